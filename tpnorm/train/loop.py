"""The training loop."""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.graphs.step import graph_step
from tpnorm.hf.llama import Llama
from tpnorm.host_reads import no_host_reads
from tpnorm.layers.routing import record_routing
from tpnorm.ops.checks import check_id_range
from tpnorm.parallel.clipping import clip_grad_norm_
from tpnorm.train import lora_from, usage
from tpnorm.train.background import start_background
from tpnorm.train.balancing import Balancing, balancing_coefficient, real_tokens
from tpnorm.train.build import build_model
from tpnorm.train.checkpoint import Checkpoints, Progress
from tpnorm.train.data.corpus import Batch
from tpnorm.train.export import check_export_folder, export
from tpnorm.train.memory import choose_speedups, host_bytes
from tpnorm.train.opening import opening_lines
from tpnorm.train.optimizer import build_optimizer, learning_rate
from tpnorm.train.report import Reporter, as_json
from tpnorm.train.samples import hub_commits, read_samples
from tpnorm.train.settings import conflicts, settings_of
from tpnorm.train.source import Source
from tpnorm.train.stop import StopRequest
from tpnorm.train.tensors import local_tensors, shards_to_store
from tpnorm.train.timeout import lift_time_limit, time_limit
from tpnorm.train.trace import Trace
from tpnorm.train.working_copy import WorkingCopy
from tpnorm.train.world import DataError, RunError, all_ranks, count_devices

_STUCK_STEPS = 3  # a run that has skipped this many steps in a row is no longer learning
_ReadBatch = Callable[[int, int], Batch]  # from a first sample and a number of samples


class Trainer:
    """One run, on data-parallel replicas that are each `--cp` tensor-parallel groups."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        """Do everything that can refuse the arguments, and only then fill the weights."""
        self.args = args
        self.device = device
        self.stop = StopRequest()
        self.ranks = all_ranks(device)

        # For the weights, which `mesh` splits, context-parallel ranks are data-parallel too.
        self.dp_size = dist.get_world_size() // (args.tp * args.cp)
        shape = (self.dp_size * args.cp, args.tp)
        mesh = of_batch = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        cp_group = None
        if args.cp > 1:
            axes = (self.dp_size, args.cp, args.tp)
            of_batch = init_device_mesh(device.type, axes, mesh_dim_names=("dp", "cp", "tp"))
            cp_group = of_batch.get_group("cp")
        self.dp_group = of_batch.get_group("dp")
        self.tp_group = mesh.get_group("tp")
        self.dp_rank = of_batch.get_local_rank("dp")
        self.replica_batch_size = args.batch_size // self.dp_size
        self.groups = [*self.ranks.groups, *mesh.get_all_groups()]
        self.groups += [] if cp_group is None else [self.dp_group, cp_group]
        lift_time_limit(self.groups)
        self.device_count = count_devices(device)

        self.checkpoints = None
        if args.out is not None:
            self.checkpoints = Checkpoints(args.out, self.ranks, keep=args.keep_checkpoints)
        manifest = self.checkpoints.manifest if self.checkpoints else {}
        saved = manifest.get("settings", {})
        with self.ranks.agreeing():
            if self.checkpoints and args.export is not None and self.ranks.first:
                check_export_folder(args, self.checkpoints.run_id)
            self.source = Source(args)
            if self.source.folder is not None and args.data is None and not saved:
                raise ValueError(f"--model {args.model} is pretrained: name its --data")
            config, is_pretrained = self.source.config, self.source.folder is not None
            args.router_aux_loss_coef = balancing_coefficient(args, config, is_pretrained)
            self.model = build_model(config, args, mesh, cp_group)
        self.balancing = None
        if config.sparse_layers():
            self.balancing = Balancing(config, args.router_aux_loss_coef, device)
        self.speedups = choose_speedups(self.model, args, device, self.device_count)
        with self.ranks.agreeing():
            commits = hub_commits(args, saved.get("data_commits", {})) if self.ranks.first else {}
        commits = self.ranks.gather(commits)[0]  # so that all ranks read one version of a data set
        with self.ranks.agreeing():
            self.corpus = read_samples(self.source, args, commits)
            if args.eval_every and not self.corpus.eval_samples:
                raise ValueError(
                    f"--eval-every needs held-out data, but --eval-fraction {args.eval_fraction} "
                    "holds out no sample of this --data: raise it, or add --eval-data"
                )
        with self.ranks.agreeing():
            self.source.fetch_weights(args)
        self.settings = settings_of(args, self.source, self.corpus, self.ranks)
        self.settings["data_commits"] = commits
        done = manifest["progress"]["step"] if saved else 0
        if saved and (found := conflicts(saved, self.settings, done, args.accept_new_tokens)):
            raise RunError(
                f"cannot resume the run in {args.out}: {'; '.join(found)}. Use the run's own "
                "settings, or new folders for a new run"
            )
        if args.epochs is not None:
            epochs = Fraction(str(args.epochs))  # in floats, 1.1 * 50 is more than 55
            args.steps = math.ceil(epochs * self.corpus.train_samples / args.batch_size)

        self.model.to_empty(device=device)
        self.optimizer = build_optimizer(self.model, args)
        self.progress = self.resume_or_initialise()
        with self.ranks.agreeing():
            line = manifest.get("metrics")
            self.reporter = Reporter(args, active=self.ranks.first, steps_done=done, last_line=line)
        peak = usage.peak_flops(args, device)
        flops = usage.flops_per_token(self.model, args.seq_len)
        self.peak_tokens_per_second = peak and peak * self.device_count / flops

        self.working_copy = None
        if self.speedups.without_working_copy is None:
            self.working_copy = WorkingCopy(self.model, args, mesh, cp_group, device)
        self.graphs = None
        if self.speedups.without_graphs is None:
            self.graphs = graph_step(self.forward_and_backward)
        self.without_async_saves = self.start_async_saves()

    def start_async_saves(self) -> str | None:
        """Let `--save-every` write while the training goes on. Return why not, if it cannot."""
        if self.checkpoints is None or self.args.save_every is None:
            return "no --save-every"
        tensors = local_tensors(self.stored_shards())
        other_bytes = host_bytes(self.model, self.args, self.dp_size * self.args.cp)
        background = start_background(self.args, tensors, self.device, other_bytes)
        if isinstance(background, str):
            return background
        self.checkpoints.background = background
        return None

    def close(self) -> None:
        """Free the CUDA graphs' memory."""
        if self.graphs is not None:
            self.graphs.release()
            torch.cuda.empty_cache()

    def stored_shards(self) -> dict[str, Tensor]:
        """Return this rank's part of what a checkpoint holds."""
        # Frozen weights come from --model again. Random ones cannot, since another kind of device
        # would draw other values from the same seed.
        are_random = self.source.folder is None
        return shards_to_store(self.model, self.optimizer, with_frozen_weights=are_random)

    def resume_or_initialise(self) -> Progress:
        """Fill the weights from the newest checkpoint, or else from `--model`."""
        is_resumed = self.checkpoints is not None and self.checkpoints.newest is not None
        if not is_resumed or self.args.lora_rank is not None:  # an adapter needs its frozen base
            torch.manual_seed(self.args.seed)
            with self.ranks.agreeing():
                if self.source.folder is not None:
                    self.model.load_pretrained(self.source.folder, base_name=self.args.model)
                else:
                    self.model.reset_parameters()
        if self.args.lora_from is not None and not is_resumed:
            with self.ranks.agreeing():
                lora_from.load(self.model, self.args.lora_from)
        if self.checkpoints is None or not is_resumed:
            return Progress()
        progress = self.checkpoints.load(self.stored_shards())
        if progress.step > self.args.steps:
            stop = "--steps is" if self.args.epochs is None else "--epochs ends at step"
            raise RunError(f"{stop} {self.args.steps}, but the run is at step {progress.step}")
        for state in self.optimizer.state.values():
            if "step" in state:  # Muon counts none for its matrices
                state["step"].fill_(progress.updates)
        return progress

    def run(self) -> bool:
        """Train to the last step, and export. Return False if asked to stop before."""
        args, progress, reporter = self.args, self.progress, self.reporter
        reporter.say(opening_lines(self))
        lines: list[dict[str, Any]] = []  # the first and the latest
        trace = Trace(args, self.device)
        with self.stop, closing(reporter), closing(self), closing(trace), self.keeping_work(lines):
            while progress.step < args.steps:
                with trace.step(progress.step + 1), time_limit(self.groups, args.timeout):
                    line = self.step()
                    stopping, save_failed, line["peak_memory_bytes"] = self.exchange_status()
                lines[1:] = [line]
                if save_failed and self.checkpoints is not None and progress.step < args.steps:
                    self.checkpoints.wait()  # raises the failure on every rank
                self.finish_step(line, stopping=bool(stopping))
                if stopping:
                    kept = "the same command resumes" if args.out else "no --out to save under"
                    reporter.say(f"stopped after step {progress.step}: {kept}")
                    return False

        if lines:
            first, final = lines[0], lines[-1]
            count = final["step"] - first["step"] + 1
            reporter.say(f"loss {first['loss']:.3f} -> {final['loss']:.3f} in {count} steps")
        else:  # a finished run, whose last evaluation may be what failed
            final = self.evaluation()
            reporter.show_evaluation(final | {"step": progress.step})
        if progress.skips >= _STUCK_STEPS or not self.is_sound(final):
            raise self.divergence()
        self.export()
        return True

    @contextmanager
    def keeping_work(self, lines: list[dict[str, Any]]) -> Iterator[None]:
        """If the block fails, finish a save under way. If its data is bad, save `lines[-1]`."""
        if (checkpoints := self.checkpoints) is None:
            yield
            return
        with closing(checkpoints):
            try:
                yield
            except DataError as error:
                if not lines:
                    raise
                if checkpoints.saved_step != self.progress.step:
                    self.save(checkpoints, lines[-1], training_goes_on=False)
                checkpoints.wait()
                raise RunError(f"{error}. Step {self.progress.step} is saved") from error

    def finish_step(self, line: dict[str, Any], *, stopping: bool) -> None:
        """Save, evaluate and report, as far as each is due after the step of these metrics."""
        args, progress = self.args, self.progress
        last = progress.step == args.steps
        if last:
            self.close()  # evaluation cannot use the graphs' memory while they live
        if progress.skips >= _STUCK_STEPS and not self.is_sound(line):
            self.reporter.record(line)
            raise self.divergence()  # no later step could mend these weights
        is_due = _due(progress.step, args.save_every) and not line["skipped"]
        checkpoints = self.checkpoints if is_due or last or stopping else None
        if checkpoints is not None:  # first, so that no failure of what follows loses a step
            self.save(checkpoints, line, training_goes_on=not (last or stopping))
        if last or _due(progress.step, args.eval_every):
            line |= self.evaluation()
        self.reporter.record(line)
        # A diverged run must not push out its good checkpoints.
        if checkpoints is not None and not line["skipped"] and self.is_sound(line):
            checkpoints.prune()

    def step(self) -> dict[str, Any]:
        """Make one update, and return its line of metrics."""
        args, progress = self.args, self.progress
        start = time.perf_counter()
        batch = self.replica_batch(self.corpus.train_batch, progress.samples)
        progress.step += 1
        progress.samples += args.batch_size

        # Every micro-batch divides by the whole batch's number of targets, so their losses add up.
        targets = self.sum_over_replicas(self.count_targets(batch))
        loss = self.accumulate_gradients(batch, targets)

        grad_norm = clip_grad_norm_(self.model, args.max_grad_norm or math.inf).item()
        lr = learning_rate(args, progress.step)
        skipped = not math.isfinite(grad_norm)  # the norm is the same on every rank
        if skipped:
            progress.skips += 1
        else:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            progress.updates += 1
            progress.skips = 0
        self.optimizer.zero_grad()

        mean_loss = self.sum_over_replicas(loss).item()  # waits for the GPU, so the time is true
        tokens_per_second = args.batch_size * args.seq_len / (time.perf_counter() - start)
        return {
            "step": progress.step,
            "loss": mean_loss,
            "grad_norm": grad_norm,
            "lr": lr,
            "skipped": skipped,
            "samples": progress.samples,
            "tokens_per_second": tokens_per_second,
            "mfu": self.peak_tokens_per_second and tokens_per_second / self.peak_tokens_per_second,
            **(self.balancing.end_step(self.sum_over_replicas) if self.balancing else {}),
        }

    def accumulate_gradients(self, batch: Batch, targets: Tensor) -> Tensor:
        """Run this replica's batch without waiting for the device, and return its loss."""
        (ids, labels, *_), size = batch, self.source.config.vocab_size
        check_id_range("input_ids", ids, size)  # while they are on the host
        check_id_range("labels", labels, size, IGNORE_INDEX)
        micro_batches = self.micro_batches(batch)
        run = self.forward_and_backward if self.graphs is None else self.replay
        loss = torch.zeros((), device=self.device)
        if self.working_copy is not None:
            self.working_copy.begin_step()
        with no_host_reads():
            for index, micro_batch in enumerate(micro_batches):
                self.reseed(index)
                loss += run(targets, *micro_batch)
        if self.working_copy is not None:
            self.working_copy.end_step()
        return loss

    def forward_and_backward(self, targets: Tensor, *batch: Tensor) -> Tensor:
        if self.balancing is None:
            loss = objective = self.loss(batch, targets)
        else:
            with record_routing(self.computing_model()) as routing:
                loss = self.loss(batch, targets)
            objective = loss + self.balancing.add(routing, batch[1], targets)
        (objective * self.dp_size).backward()  # undoes the average over the replicas
        return loss.detach()

    def replay(self, targets: Tensor, *batch: Tensor) -> Tensor:
        assert self.graphs is not None
        loss = self.graphs(targets, *batch)
        if dist.get_world_size() > 1:
            # torch cannot time a graph's collectives. This one queues behind them, and is timed.
            dist.all_reduce(torch.zeros((), device=self.device), group=self.tp_group)
        return loss

    @torch.no_grad()
    def evaluate(self, read: _ReadBatch, samples: int) -> float:
        """Return the mean loss of a token in the first `samples` samples that `read` gives."""
        args = self.args
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)  # of losses, and of targets
        self.model.eval()
        eager = torch.compiler.set_stance("force_eager") if args.compile else nullcontext()
        with eager, time_limit(self.groups, args.timeout):
            for start in range(0, samples, args.batch_size):
                for batch in self.micro_batches(self.replica_batch(read, start)):
                    sums[0] += self.loss(batch, 1)
                    sums[1] += self.count_targets(batch)
            loss, targets = self.sum_over_replicas(sums)
        self.model.train()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # FSDP2's root would stay gathered until a backward
        return (loss / targets).item()

    def held_out_loss(self) -> float:
        samples = min(self.corpus.eval_samples, self.args.eval_batches * self.args.batch_size)
        return self.evaluate(self.corpus.eval_batch, samples)

    def evaluation(self) -> dict[str, float]:
        """Return the metrics of the held-out samples, if there are any."""
        return {"eval_loss": self.held_out_loss()} if self.corpus.eval_samples else {}

    def is_sound(self, line: dict[str, Any]) -> bool:
        """Whether the weights give a finite loss: on the run's first batch, and any in `line`.

        A finite gradient does not show that, since the update after it may have ruined them.
        """
        first_loss = self.evaluate(self.corpus.train_batch, self.args.batch_size)
        return math.isfinite(first_loss + line.get("eval_loss", 0.0))

    def divergence(self) -> RunError:
        return RunError(
            f"the run has diverged: after step {self.progress.step}, the loss or its gradient is "
            "no longer finite. Nothing is exported, and any earlier checkpoints are kept"
        )

    def save(
        self, checkpoints: Checkpoints, line: dict[str, Any], *, training_goes_on: bool
    ) -> None:
        """Save a checkpoint of the step whose metrics are `line`."""
        self.reporter.flush()  # the steps before a checkpoint are never run again
        try:
            state = self.progress, self.settings, as_json(line), self.stored_shards()
            checkpoints.save(*state, training_goes_on=training_goes_on)
        except RunError:
            is_last = self.progress.step == self.args.steps and not line["skipped"]
            if is_last and self.is_sound(self.evaluation()):
                self.export()  # it is smaller, and may fit on a disk where the checkpoint does not
            raise

    def export(self) -> None:
        if self.checkpoints is not None and self.args.export is not None:
            export(self.model, self.source, self.args, self.ranks, self.checkpoints.run_id)
            self.reporter.say(f"exported to {self.args.export}")

    def computing_model(self) -> Llama:
        # Evaluation takes the optimizer's weights, since a working copy is one update behind.
        return self.working_copy.model if self.working_copy and self.model.training else self.model

    def loss(self, batch: Batch, divisor: Tensor | int) -> Tensor:
        """Return the sum of the batch's token losses, over `divisor`."""
        model = self.computing_model()
        inputs = dict(zip(("labels", "position_ids"), batch[1:], strict=False))
        if self.balancing is not None:
            inputs["balancing_mask"] = real_tokens(inputs["labels"])
        with torch.autocast(self.device.type, torch.bfloat16, self.args.dtype == "bfloat16"):
            return model(batch[0], **inputs, num_items_in_batch=divisor).loss

    def replica_batch(self, read: _ReadBatch, start: int) -> Batch:
        """Return this replica's part of the batch that begins at sample `start`.

        Token files are checked as they are read, so all ranks must learn what one replica finds.
        """
        batch: Batch = ()
        failure = ""
        try:
            batch = read(start + self.dp_rank * self.replica_batch_size, self.replica_batch_size)
        except (OSError, ValueError) as error:
            failure = str(error)
        failures = torch.tensor(int(not batch), device=self.device)
        dist.all_reduce(failures)
        if failures.item():
            raise DataError(next(filter(None, self.ranks.gather(failure))))
        return batch

    def micro_batches(self, batch: Batch) -> list[Batch]:
        size = self.args.micro_batch_size or self.replica_batch_size
        return list(zip(*(tensor.to(self.device).split(size) for tensor in batch), strict=True))

    def count_targets(self, batch: Batch) -> Tensor:
        _, labels, *_ = batch
        return (labels[:, 1:] != IGNORE_INDEX).sum().to(self.device)

    def reseed(self, micro_batch: int) -> None:
        """Seed dropout alike within a tensor-parallel group, and differently in each replica.

        The seed follows from the step, so a checkpoint needs no generator state.
        """
        key = (self.progress.step, micro_batch, self.dp_rank)
        sequence = np.random.SeedSequence(self.args.seed, spawn_key=key)
        seed = int(sequence.generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def sum_over_replicas(self, x: Tensor) -> Tensor:
        """Sum `x` over the data-parallel group in place, and return it."""
        if self.dp_size > 1:
            dist.all_reduce(x, group=self.dp_group)
        return x

    def exchange_status(self) -> list[int]:
        """Return whether any rank was asked to stop or has failed to save, and the peak memory."""
        save_failed = self.checkpoints is not None and self.checkpoints.has_failed
        own = [bool(self.stop), save_failed, usage.peak_memory(self.device)]
        status = torch.tensor(own, device=self.device)
        dist.all_reduce(status, dist.ReduceOp.MAX)
        return status.tolist()


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
