import torch
from safetensors.torch import save_file

from snapsplat.ops.losses import VGG_BLOCKS, create_lpips_loss


def test_lpips_is_zero_for_equal_images_and_grows_with_noise(tmp_path, monkeypatch):
    torch.manual_seed(0)
    tensors, in_channels = {}, 3
    for layer_index in (index for block in VGG_BLOCKS for index in block):
        tensors[f"features.{layer_index}.weight"] = torch.randn(8, in_channels, 3, 3) / 6
        tensors[f"features.{layer_index}.bias"] = torch.zeros(8)
        in_channels = 8
    save_file(tensors, tmp_path / "vgg.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: tmp_path / "vgg.safetensors")
    lpips_loss, image, noise = create_lpips_loss(torch.device("cpu")), torch.rand(3, 48, 48), torch.randn(3, 48, 48)
    clean_loss, low_noise_loss, high_noise_loss = (lpips_loss(image + std * noise, image) for std in (0, 0.02, 0.2))
    assert 0 == clean_loss < low_noise_loss < high_noise_loss
