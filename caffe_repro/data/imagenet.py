"""ImageNet's classes."""

import re

SYNSET = re.compile(r"n\d{8}\b")


def is_synset(name: str) -> bool:
    return bool(SYNSET.match(name))


def imagenet_class_names() -> tuple[str, ...]:
    """Such as "n01440764 tench, Tinca tinca", in Caffe's order: by synset."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return tuple(f"{synset} {info.label_name_to_description(synset)}" for synset in info.label_names())
