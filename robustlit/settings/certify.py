"""What to prove, and with which engine."""

from typing import Literal, Self

from pydantic import Field, model_validator

from robustlit.schema import Radius, Schema

BoundMethod = Literal["ibp", "crown_ibp", "crown", "dual", "alpha_crown"]
EngineName = Literal["auto", "auto_lirpa", "native"]
Precision = Literal["float32", "half", "bfloat16", "float16"]


class BoundsSettings(Schema):
    engine: EngineName = "auto"
    """`auto` trains `crown_ibp` with auto_LiRPA, and is native otherwise; each gives way where the other is needed."""
    compile: bool = False
    """Fuse the native engine's training kernels with `torch.compile`, and prefer that engine. Meant for a GPU."""

    @model_validator(mode="after")
    def _compiles_natively(self) -> Self:
        if self.compile and self.engine == "auto_lirpa":
            raise ValueError("only the native engine compiles; set bounds.engine=native or bounds.compile=false")
        return self


class CertifySettings(Schema):
    method: Literal["auto", BoundMethod, "smoothing", "none"] = "auto"
    """`auto` is smoothing where there is a sigma, as for a noise-trained checkpoint, and else the cascade of bounds."""
    radii: tuple[Radius, ...] = ()
    """Further radii to decide, for a curve of certified accuracy."""
    sigma: Radius | None = Field(None, gt=0)
    """Smoothing: the deviation of the noise. Defaults to the one that the checkpoint was trained with."""
    n: int = Field(100_000, ge=1)
    """Smoothing: the most draws for an image."""
    alpha: float = Field(0.001, gt=0, lt=0.5)
    """Smoothing: the chance that an image's certificate is wrong."""
    stop_early: bool = True
    """Smoothing: stop drawing once the asked radii are decided. False draws `n` for each image, as Cohen et al. do."""
    precision: Precision = "float32"
    """Smoothing: the arithmetic of the network. `half` is 16 bits where the hardware has them, which is faster."""
