"""Language models. Each keyword is the command's flag of that name, with the same default."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from milane import _native
from milane._report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

Path = str | os.PathLike[str]
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Hardware(TypedDict, total=False):
    device: str
    chip: str
    threads: int
    precision: str
    plan: str


class Chat(TypedDict, total=False):
    system: str
    think: bool


class Source(TypedDict, total=False):
    adapter: Path
    tokenizer: Path
    quantize: str
    scratch: bool


class Loading(Source, Hardware, total=False):
    calibration: Path
    prefill_device: str


class Request(Chat, total=False):
    raw: bool
    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int


class Generation(Loading, Request, total=False):
    pass


class Evaluation(Source, Hardware, Chat, total=False):
    calibration: Path
    seq: int


class Export(Source, Chat, total=False):
    dtype: str
    context: int
    force: bool


class Training(Hardware, Chat, total=False):
    model: Path
    tokenizer: Path
    out: Path
    scratch: bool
    resume: bool
    force: bool
    steps: int
    batch: int
    seq: int
    accum: int
    lr: float
    warmup: int
    clip: float
    weight_decay: float
    seed: int
    lora: int
    adapter: Path
    lora_alpha: float
    lora_targets: Sequence[str]
    lora_layers: int
    save_every: int
    eval_every: int
    stop_after: int
    sample_tokens: int
    max_memory: int
    recompute: bool


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _ignore(_: object) -> None:
    pass


def train(
    data: Path | Sequence[Path] = (),
    *,
    on_event: Callable[[dict[str, Any]], object] = _ignore,
    **options: Unpack[Training],
) -> Report:
    """Trains or fine-tunes a model, and gives the run's summary, whose `out` is its folder.

    `on_event` gets each event of `metrics.jsonl` as it happens. If it raises, or on Ctrl-C, the
    run is saved and the exception goes on; `resume=True` continues the run.
    """
    return _native.train(dict(options, data=_listed(data)), on_event)


def evaluate(model: Path, data: Path | Sequence[Path], **options: Unpack[Evaluation]) -> Report:
    """A model's `loss` and `perplexity` on some data, and how many `tokens` that was."""
    return _native.evaluate(dict(options, model=model, data=_listed(data)))


def export(model: Path, format: str, out: Path, **options: Unpack[Export]) -> Report:
    """Writes a model, with its adapter merged in, as "hf", "gguf", "coreml" or "llama2c"."""
    return _native.export(dict(options, model=model, format=format, out=out))


def generate(
    model: Path,
    prompt: Prompt = "",
    *,
    on_text: Callable[[str], object] = _ignore,
    **options: Unpack[Generation],
) -> Report:
    """Loads a model and calls `Generator.generate` once."""
    loading: Any = {key: it for key, it in options.items() if key in Loading.__annotations__}
    request: Any = {key: it for key, it in options.items() if key not in loading}
    return Generator(model, **loading).generate(prompt, on_text=on_text, **request)


class _Closed(Exception):
    """The reader of a stream has left."""


class Generator:
    """A loaded model. A prompt that begins as the last one did costs only its new tokens."""

    def __init__(self, model: Path, **options: Unpack[Loading]) -> None:
        self._native = _native.Generator(dict(options, model=model))

    def generate(
        self,
        prompt: Prompt = "",
        *,
        on_text: Callable[[str], object] = _ignore,
        **options: Unpack[Request],
    ) -> Report:
        """Continues a text, or answers it if the model has a chat template and `raw` is not set.

        The prompt may also be a list of `{"role", "content"}` messages, or of token ids. `on_text`
        gets each piece as it is made. The result has `text`, `ids` and `finish_reason`.
        """
        given = dict(options, prompt=prompt, stop=_listed(options.get("stop")))
        return self._native.generate(given, on_text)

    def stream(self, prompt: Prompt = "", **options: Unpack[Request]) -> Iterator[str]:
        """`generate`, as an iterator over the pieces of text. Closing it stops the model."""
        import queue
        import threading

        pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
        closed = threading.Event()

        def send(piece: str) -> None:
            if closed.is_set():
                raise _Closed
            pieces.put(piece)

        def work() -> None:
            try:
                self.generate(prompt, on_text=send, **options)
                pieces.put(None)
            except BaseException as error:
                pieces.put(error)

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            while (piece := pieces.get()) is not None:
                if isinstance(piece, BaseException):
                    raise piece
                yield piece
        finally:
            closed.set()
            worker.join()
