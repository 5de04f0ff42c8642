"""The report of `verify paper`."""

from caffe_repro.reports.document import Block, Document, Heading, Paragraph, Status, Table
from caffe_repro.reports.inspection import layer_table
from caffe_repro.verify.paper import STACK_CHANNELS, PaperCheck
from caffe_repro.vgg import paper

_OFTEN_MISQUOTED = (
    "Three 3x3 layers at C = 64 have 110,592 weights. The often quoted 36,864 is one layer's.",
    'The paper\'s initial "variance" of 10^-2 must be read as a standard deviation of 0.01. '
    "Taken literally (std 0.1), it gives an untrained net A logits of about 1e8.",
    "The ILSVRC test set has 100,000 images. The 50,000 are the validation set, which most results are for.",
)
_WHY_NOT_FROM_A = (
    "The paper seeded B to E from a trained A, because nets that deep do not leave chance from its Gaussian "
    "weights. Its authors later found that Glorot's initialisation makes the seeding unnecessary. That needs no "
    "trained A, so it is the generator's default; train-from-prototxt --init-from-a does it the paper's way."
)


def paper_document(check: PaperCheck) -> Document:
    nets = [
        (
            net.source,
            net.config,
            "differs" if net.problems else "agrees",
            net.weight_layers,
            net.param_count,
            net.table_2_millions,
            net.multiply_accumulates,
        )
        for net in check.nets
    ]
    failed: dict[int, Status] = {row: "bad" for row, net in enumerate(check.nets) if net.problems}
    stacks = [
        (
            f"{stack.layers} of {stack.kernel}x{stack.kernel}",
            f"{stack.receptive_field}x{stack.receptive_field}",
            f"{stack.weights_in_c_squared} C²",
            f"{stack.paper_in_c_squared} C²" if stack.paper_in_c_squared else None,
            stack.weights,
        )
        for stack in check.stacks
    ]
    verdicts = [Paragraph(problem, "bad") for problem in check.problems]
    blocks: list[Block] = [
        *(verdicts or [Paragraph("Every net agrees with the paper, layer by layer.", "good")]),
        Heading("Tables 1 and 2"),
        Table(
            ("Net", "Column", "Result", "Weight layers", "Parameters", "Table 2 (millions)", "MACs per image"),
            nets,
            text_columns=3,
            statuses=failed,
        ),
        *(layer_table(net.layers, folded_under=f"Layers of {net.source}") for net in check.nets),
        Heading("Stacks of small filters against large filters"),
        Table(("Layers", "Receptive field", "Weights", "Paper", f"At C = {STACK_CHANNELS}"), stacks),
        Paragraph(
            f"One 7x7 layer has {check.one_7x7_percent_more}% more weights than three 3x3 layers; "
            f"the paper says {paper.ONE_7X7_PERCENT_MORE}%."
        ),
        Heading("Often misquoted"),
        *map(Paragraph, _OFTEN_MISQUOTED),
        Heading("Why B to E do not start from A by default"),
        Paragraph(_WHY_NOT_FROM_A),
    ]
    return Document("VGG nets against the paper", blocks)
