"""The graph pass behind dense evaluation: fully connected layers become convolutions."""

from torch import nn

from caffe_repro.graph.rewrite import with_definition
from caffe_repro.layers.inner_product import InnerProduct
from caffe_repro.layers.sources import Source
from caffe_repro.net.module import Net
from caffe_repro.net.plan import Plan, plan_net
from caffe_repro.proto import schema


def convolutional(net: Net) -> tuple[Plan, dict[int, nn.Parameter]]:
    """A plan that takes any image at least as large as the crop, and its parameters as views of the net's."""
    graph, tensors = net.plan.graph, net.param_list
    transposed = set()
    for planned in net.plan.layers:
        layer, bottoms = planned.layer, net.plan.bottom_shapes(planned.node)
        if not isinstance(layer, Source) and layer.windows(*bottoms) is None:
            raise layer.error("this layer cannot slide over a whole image", hint="use --method center or multi-crop")
        if isinstance(layer, InnerProduct):
            height, width = bottoms[0][2:] if len(bottoms[0]) == 4 else (1, 1)
            definition = schema.copy_of(planned.node.definition)
            definition.type = "Convolution"
            definition.ClearField("blobs")
            definition.convolution_param.CopyFrom(
                schema.ConvolutionParameter(
                    num_output=layer.options.num_output, kernel_size=[height, width], bias_term=layer.options.bias_term
                )
            )
            graph = with_definition(graph, planned.node, definition)
            if layer.options.transpose:
                transposed.add(planned.params[0])
    plan = plan_net(graph)
    views = ((tensor.t() if i in transposed else tensor).detach() for i, tensor in enumerate(tensors))
    return plan, {
        index: nn.Parameter(view.reshape(param.shape), requires_grad=False)
        for index, (view, param) in enumerate(zip(views, plan.params, strict=True))
    }
