"""A resumable optimizer loop, on the device and in the precision that suit the machine."""

import copy
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from dap_serve.errors import InvalidInputError
from dap_serve.model.vit import Vit
from dap_serve.utils.progress import Progress, log_estimated_time
from dap_training.cache import ResumeCache, compute_fingerprint
from dap_training.data.dataset import Dataset
from dap_training.data.encoder import Encoder
from dap_training.recipes.int8_linear import quantize_block, supports_int8

SAVE_INTERVAL_SECONDS = 10
MAX_GRADIENT_NORM = 1
MAX_CACHED_PIXEL_BYTES = {"cpu": 2**28, "cuda": 2**32}


def select_device(name: str | None) -> torch.device:
    """Return the device `name`, else $DAP_DEVICE, else CUDA if it is available. It must be usable."""
    name = name or os.environ.get("DAP_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InvalidInputError(f"The device {name} cannot be used ({cause}). Try --device cpu.") from None
    return device


def get_engine_device(name: str | None) -> str | None:
    """Return the `create_engine` device for a torch device name: the CPU if that was asked for."""
    return "cpu" if name and torch.device(name).type == "cpu" else None


@contextmanager
def seed_torch(*seed: int) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


@dataclass(frozen=True)
class Schedule:
    rows: np.ndarray  # of the data set, to train on
    batch_size: int
    micro_batch_size: int  # images per backward pass on a CPU, to bound memory
    step_count: int
    max_step_count: int  # when a time budget sets the count
    compute_learning_rate: Callable[[int, int], float]  # from the step and the step count


@dataclass(frozen=True)
class Trainer:
    device: torch.device
    seed: int
    cache: ResumeCache
    progress: Progress
    max_minutes: float | None = None  # for each generator

    @property
    def uses_bf16(self) -> bool:
        """Only with hardware support, since emulation is slow."""
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def copy_to_device(self, vit: Vit) -> Vit:
        """Convert the frozen blocks to the fastest precision once. Autocast would at every step."""
        blocks = vit.blocks
        if self.uses_bf16 or self.device.type != "cpu":
            dtype = torch.bfloat16 if self.uses_bf16 else None
            blocks = nn.ModuleList(copy.deepcopy(block).to(self.device, dtype) for block in blocks)
        elif supports_int8():
            blocks = nn.ModuleList(map(quantize_block, blocks))
        return copy.deepcopy(vit, {id(vit.blocks): blocks}).to(self.device)

    def create_image_loader(self, dataset: Dataset, encoder: Encoder) -> Callable[[list[int]], Tensor]:
        """Return a function from rows to uint8 [N, size, size, 3] on the device, with an LRU cache."""
        max_bytes = MAX_CACHED_PIXEL_BYTES.get(self.device.type, MAX_CACHED_PIXEL_BYTES["cpu"])

        @lru_cache(max_bytes // (3 * encoder.config.size**2))
        def load_image(row: int) -> Tensor:
            return torch.tensor(encoder.read_pixels(dataset.examples[row]), device=self.device)

        return lambda rows: torch.stack([load_image(row) for row in rows])

    def run(
        self,
        stage: str,
        run_id: str,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        compute_loss: Callable[[list[int]], Tensor],
    ) -> None:
        """Optimize, resuming from the cached state of `run_id`. `compute_loss(rows)` returns a sum."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        batch_size = min(schedule.batch_size, len(schedule.rows))
        micro_batch_size = (
            batch_size if self.device.type == "cuda" else min(schedule.micro_batch_size, batch_size)
        )
        key = compute_fingerprint(run_id, f"{self.device.type} {self.max_minutes} {schedule.step_count}")
        if saved := self.cache.get(key):
            first_step, step_count, values, state = torch.load(
                io.BytesIO(saved), self.device, weights_only=True
            )
            optimizer.load_state_dict(state)
            for parameter, value in zip(parameters, values, strict=True):
                parameter.data.copy_(value)
        else:
            step_seconds = (
                self._time_backward_pass(compute_loss, schedule.rows[:micro_batch_size])
                * batch_size
                / micro_batch_size
            )
            optimizer.zero_grad()
            first_step, step_count = 0, schedule.step_count
            if self.max_minutes:
                step_count = int(np.clip(60 * self.max_minutes / step_seconds, 1, schedule.max_step_count))
            log_estimated_time(stage, step_count * step_seconds)
        batches, saved_at = (
            _shuffle_batches(schedule.rows, batch_size, step_count, self.seed),
            time.monotonic(),
        )
        self.progress(stage, first_step, step_count)
        for step in range(first_step, step_count):
            with seed_torch(self.seed, step):
                for rows in torch.tensor(batches[step]).split(micro_batch_size):
                    (compute_loss(rows.tolist()) / batch_size).backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            for group in optimizer.param_groups:
                group["lr"] = schedule.compute_learning_rate(step, step_count)
            optimizer.step()
            optimizer.zero_grad()
            if time.monotonic() > saved_at + SAVE_INTERVAL_SECONDS or step + 1 == step_count:
                buffer, saved_at = io.BytesIO(), time.monotonic()
                torch.save(
                    (
                        step + 1,
                        step_count,
                        [parameter.data for parameter in parameters],
                        optimizer.state_dict(),
                    ),
                    buffer,
                )
                self.cache.update({key: buffer.getvalue()})
            self.progress(stage, step + 1, step_count)

    def _time_backward_pass(self, compute_loss: Callable[[list[int]], Tensor], rows: np.ndarray) -> float:
        with seed_torch(self.seed):
            for _ in range(2):  # the first pass loads kernels and images
                start_time = time.monotonic()
                loss = compute_loss(rows.tolist())
                loss.backward()
                loss.item()  # waits for the device
        return time.monotonic() - start_time


def _shuffle_batches(rows: np.ndarray, batch_size: int, step_count: int, seed: int) -> np.ndarray:
    """Return [step_count, batch_size], with `rows` in a new order in each epoch."""
    random, total = np.random.default_rng(seed), step_count * batch_size
    epochs = [random.permutation(rows) for _ in range(-(-total // len(rows)))]
    return np.concatenate(epochs)[:total].reshape(step_count, batch_size)
