"""Both spellings of depthwise convolution, each a Convolution with one group per channel."""

from caffe_repro.layers.convolution import Convolution
from caffe_repro.layers.registry import at_least, register
from caffe_repro.proto import schema
from caffe_repro.proto.schema import Shape

_USE_CONVOLUTION = 'for any other grouping, use type "Convolution"'


class _Depthwise(Convolution):
    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.require_4d(bottoms[0])
        if self.options.axis != 1:
            raise self.error("the channels must be on axis 1", "axis", _USE_CONVOLUTION)
        for field in ("num_output", "group"):
            if getattr(self.options, field) != bottoms[0][1]:
                problem = f"{field} must equal the channels of bottom {self.describe_bottom(0, bottoms[0])}"
                raise self.error(problem, field, _USE_CONVOLUTION)
        return super().top_shapes(*bottoms)


@register("DepthwiseConvolution", options="convolution_param", bottoms=at_least(1), tops=at_least(1))
class DepthwiseConvolution(_Depthwise):
    """The file states num_output and group, as for Convolution."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if any(dilation != 1 for dilation in self.options.dilation):
            raise self.error(
                "the fork's kernel ignores dilation, so what this net computed is unknown",
                "dilation",
                hint='for a dilated kernel, use type "Convolution"',
            )
        return super().top_shapes(*bottoms)


@register("ConvolutionDepthwise", options="convolution_param")
class ConvolutionDepthwise(_Depthwise):
    """The bottom supplies num_output and group, so the file may leave them out."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.require_4d(bottoms[0])
        self.options = schema.copy_of(self.options)
        for field in ("num_output", "group"):
            if not self.options.HasField(field):
                setattr(self.options, field, bottoms[0][1])
        return super().top_shapes(*bottoms)
