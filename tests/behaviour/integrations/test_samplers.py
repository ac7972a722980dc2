"""Diffusion pipelines and Stable-Baselines3's PPO, with one line added. The models are tiny."""

import pytest
import torch
from helpers.whole_runs import assert_mostly_replays, compare_runs

SIZES = {"sample_size": 8, "block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}


def stable_diffusion(diffusers, device):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(**SIZES, **blocks, cross_attention_dim=8, attention_head_dim=1)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    parts = diffusers.AutoencoderKL(**SIZES).eval(), None, None, unet.eval(), scheduler, None, None
    pipe = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)
    names = "prompt_embeds", "negative_prompt_embeds"
    return pipe, lambda: {name: torch.randn(1, 4, 8, device=device) for name in names}


def ddpm(diffusers, device):
    """Its timesteps stay on the CPU."""
    unet = diffusers.UNet2DModel(**SIZES, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
    return diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler()), dict


@pytest.fixture
def pipeline(device):
    """`pipeline(make)`: a pipeline, and a function that draws images with it or with its wrapper."""

    def build(make):
        pipe, prompt = make(pytest.importorskip("diffusers"), device)
        pipe.to(device).set_progress_bar_config(disable=True)

        def draw(pipe, *steps):
            return [torch.tensor(pipe(num_inference_steps=n, output_type="np", **prompt()).images) for n in steps]

        return pipe, draw

    return build


@pytest.mark.parametrize("make", [stable_diffusion, ddpm])
def test_a_pipeline_with_a_graphed_denoiser(graphed, pipeline, make, tmp_path):
    def run(wrap):
        pipe, draw = pipeline(make)
        pipe.unet = wrap(pipe.unet)
        images = draw(pipe, 5, 5, 8)
        pipe.save_pretrained(tmp_path)
        return images, (tmp_path / "model_index.json").read_text()

    report = compare_runs(run, graphed, tolerance=2e-3)
    assert_mostly_replays(report, 0.85)
    assert report.captures == 1


@pytest.mark.falls_back(maybe=("io", "opaque_state", "host_random"))
def test_a_graphed_pipeline_replays_its_denoiser_as_a_part(graphed, pipeline):
    def run(wrap):
        pipe, draw = pipeline(ddpm)
        return draw(wrap(pipe), *[3] * 10)

    report = compare_runs(run, graphed, tolerance=2e-3)
    assert report.reasons and report.parts["UNet2DModel"] >= 4, report


@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
@pytest.mark.parametrize("environment", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("wrapped", ["policy", "evaluate_actions"])
def test_ppo(graphed, device, tmp_path, environment, wrapped):
    algorithm = pytest.importorskip("stable_baselines3").PPO

    def run(wrap):
        model = algorithm("MlpPolicy", environment, n_steps=16, batch_size=8, n_epochs=4, seed=0, device=device)
        owner = model if wrapped == "policy" else model.policy
        setattr(owner, wrapped, wrap(getattr(owner, wrapped)))
        model.learn(48).save(tmp_path / "model")
        loaded = algorithm.load(tmp_path / "model", device=device)
        return dict(loaded.policy.state_dict()), torch.tensor(model.rollout_buffer.actions)

    assert_mostly_replays(compare_runs(run, graphed, tolerance=1e-4), 0.8)
