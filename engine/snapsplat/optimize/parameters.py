"""The trainable parameters, in units for which one learning rate suits every Gaussian and scene scale."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from torch.optim.adam import adam

from snapsplat.core.cameras import Camera
from snapsplat.core.splats import SH_DC
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.damping import StepScales
from snapsplat.rasterizer.shading import compute_sh_basis

LEARNING_RATES = {
    "mean_offsets": 0.9,  # in units of the Gaussian's initial y scale
    "log_scale_offsets": 0.05,
    "quats": 0.03,
    "opacity_logit_offsets": 0.3,
    "sh0_offsets": 0.01 / SH_DC,
    "shN": 0.07,
    "log_exposures": 0.003,
}
ADAM_BETAS = (0.8, 0.95)
# Few views underconstrain the scene. This large epsilon damps gradients below it (pixels times color error), so that
# weakly observed Gaussians keep their initial values.
ADAM_EPS = 0.003
LOG_SCALE_OFFSET_RANGE = (-0.3, 0.8)  # a Gaussian that shrinks further opens a hole for a closer camera


class GaussianParameters:
    """Offsets from `initial` Gaussians, one RGB exposure per camera, and their Adam state.

    The offsets of the means, opacities and colors are in units that `step_scales` shrinks.
    """

    def __init__(self, initial: Gaussians, step_scales: StepScales, cameras: Sequence[Camera], sh_degree: int) -> None:
        self.initial, self.sh_degree, self.initial_logits = initial, sh_degree, initial.opacities.logit(1e-4)
        self.opacity_unit = step_scales.appearance
        self.mean_offset_unit, self.color_unit = (
            unit[:, None].expand(-1, 3).contiguous()
            for unit in (initial.scales[:, 1] * step_scales.geometry, step_scales.appearance)
        )
        self.params = {
            "mean_offsets": torch.zeros_like(initial.means),
            "log_scale_offsets": torch.zeros_like(initial.scales),
            "quats": initial.rotations.clone(),
            "opacity_logit_offsets": torch.zeros_like(initial.opacities),
            "sh0_offsets": torch.zeros_like(initial.sh),
            "log_exposures": initial.means.new_zeros(len(cameras), 3, 1, 1),
        }
        if sh_degree:
            # The basis is centered on its mean over the cameras, which decorrelates `shN` from the diffuse color.
            # `shN` is gray: chroma fitted to few views extrapolates to color artifacts in other directions.
            sampled_cameras = cameras[:: len(cameras) // 8 + 1]
            bases = [self._stack_sh_basis(initial.means, camera) for camera in sampled_cameras]
            self.mean_sh_basis = torch.stack(bases).mean(0)
            self.params["shN"] = torch.zeros_like(self.mean_sh_basis)
        self.adam_states = {
            name: (torch.zeros_like(param), torch.zeros_like(param.requires_grad_()), param.new_zeros(()))
            for name, param in self.params.items()
        }

    def compute_view_gaussians(self, camera: Camera) -> Gaussians:
        """Return Gaussians of SH degree 0 with the color that `camera` sees, which render faster than full SH."""
        diffuse = self._compute_diffuse_gaussians()
        if not self.sh_degree:
            return diffuse
        centered_basis = self._stack_sh_basis(diffuse.means, camera).sub_(self.mean_sh_basis)
        gray_offset = (self.params["shN"] * centered_basis).sum(0)
        # A matrix product, since broadcasting over three channels is slow on the CPU.
        return replace(diffuse, sh=diffuse.sh + gray_offset[:, None] @ gray_offset.new_full((1, 3), 1 / SH_DC))

    def _compute_diffuse_gaussians(self) -> Gaussians:
        """Apply the activations to the parameters, omitting `shN`."""
        initial, params = self.initial, self.params
        means = torch.addcmul(initial.means, params["mean_offsets"], self.mean_offset_unit)
        scales = initial.scales * params["log_scale_offsets"].exp()
        opacities = torch.addcmul(self.initial_logits, params["opacity_logit_offsets"], self.opacity_unit).sigmoid()
        sh0 = torch.addcmul(initial.sh, params["sh0_offsets"], self.color_unit)
        return Gaussians(means, scales, params["quats"], opacities, sh0)

    def _stack_sh_basis(self, means: Float[Tensor, "n 3"], camera: Camera) -> Float[Tensor, "k n"]:
        return torch.stack(compute_sh_basis(means, camera, self.sh_degree))

    def compute_exposure_gain(self, view_index: int) -> Float[Tensor, "3 1 1"]:
        """Return the view's RGB gain. The geometric mean over all views is 1, so the Gaussians keep that exposure."""
        return (self.params["log_exposures"][view_index] - self.params["log_exposures"].mean(0)).exp()

    @torch.no_grad()
    def apply_adam_step(self, loss: Tensor, lr_scale: float) -> None:
        """Backpropagate `loss` and update every parameter at `lr_scale` times its learning rate."""
        gradients = torch.autograd.grad(loss, list(self.params.values()))
        for (name, param), gradient in zip(self.params.items(), gradients, strict=True):
            exp_avg, exp_avg_sq, step_count = self.adam_states[name]
            # The functional form, because torch.optim.Adam first imports torch's compiler, which takes over a second.
            adam(
                [param],
                [gradient.contiguous()],
                [exp_avg],
                [exp_avg_sq],
                [],
                [step_count],
                fused=True,
                lr=LEARNING_RATES[name] * lr_scale,
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                weight_decay=0.0,
                eps=ADAM_EPS,
                amsgrad=False,
                maximize=False,
            )
        self.params["log_scale_offsets"].clamp_(*LOG_SCALE_OFFSET_RANGE)

    @torch.no_grad()
    def export_gaussians(self) -> Gaussians:
        """Return the current Gaussians with unit quaternions and standard (uncentered, RGB) SH coefficients."""
        diffuse = self._compute_diffuse_gaussians()
        sh = diffuse.sh
        if self.sh_degree:
            shN = self.params["shN"][..., None]
            sh = torch.cat([sh - (shN * self.mean_sh_basis[..., None]).sum(0) / SH_DC, shN.expand(-1, -1, 3)])
        return replace(diffuse, sh=sh, rotations=normalize(self.params["quats"], dim=1))
