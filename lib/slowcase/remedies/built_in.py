"""The remedies that come with slowcase. Where no gain is predicted, a script gets them in this order."""

from slowcase.remedies.families import (
    attention,
    compiling,
    convolutions,
    graphs,
    loading,
    needless,
    optimizers,
    precision,
)

BUILT_IN = (
    needless.NO_CHECKPOINTING,
    needless.NO_CLEARING,
    loading.WORKERS,
    loading.PINNING,
    needless.NO_ARGUMENT_CHECKS,
    optimizers.FUSED,
    convolutions.CHANNELS_LAST,
    convolutions.AUTOTUNE,
    attention.FUSED,
    attention.CUDNN,
    attention.FLASH,
    attention.EFFICIENT,
    compiling.STATIC_CACHE,
    graphs.COMPILED_GRAPH,
    compiling.BLOCKS,
    compiling.COMPILE,
    compiling.REDUCE_OVERHEAD,
    compiling.MAX_AUTOTUNE,
    graphs.GRAPH,
    precision.TF32,
    precision.AUTOCAST,
)
