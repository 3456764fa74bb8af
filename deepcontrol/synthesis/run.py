"""`make-questions`: tries passages until there are enough good questions, or none or no time is left."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from actors.episode import PolicyError
from deepcontrol import stopping
from deepcontrol.agent.writers import Device, release_gpu, start_writer
from deepcontrol.cluster import connection
from deepcontrol.console import progress, say
from deepcontrol.synthesis.author import MULTI_HOP, UNANSWERABLE, Author, Draft
from deepcontrol.synthesis.checks import Duplicates
from deepcontrol.synthesis.folder import QuestionFolder
from deepcontrol.synthesis.sources import Source, Sources, split_of
from deepcontrol.training.indexes import indexed
from deepcontrol_core.config import listed
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.settings import RetrievalSettings
from retrieval_service.client import open_local
from retrieval_service.index.build import corpus_changed
from retrieval_service.index.manifest import MANIFEST, read_manifest

DEFAULT_WRITER = "ibm-granite/granite-4.0-350m"
SHARES = {UNANSWERABLE: 0.08, MULTI_HOP: 0.2}  # at most; the rest are one-hop
LOCAL_CONCURRENCY, ENDPOINT_CONCURRENCY = 48, 8
MAX_FAILED_IN_A_ROW = 16
FIRST_LOOK = 96  # tries after which a poor yield ends the run


def make_questions(
    corpus: str | Path | Sequence[str | Path],
    count: int,
    out: str | Path,
    *,
    model: str | None = None,
    endpoint: str | None = None,
    minutes: float | None = None,
    least: int | None = None,
    device: Device = "auto",
) -> QuestionFolder:
    """Writes `train.jsonl` and `dev.jsonl` from documents or an index. The same call again resumes.

    It stops at `count` questions, or after `minutes` once it has `least`. Fewer than that are an error.
    """
    connection.prepare_environment()
    if endpoint and not model:
        raise UserError("--endpoint needs --model, the name of the model that it serves.")
    model, least = model or DEFAULT_WRITER, min(least or count, count)
    folder, paths = QuestionFolder(Path(out)), listed(corpus)
    deadline = time.monotonic() + 60 * (math.inf if minutes is None else minutes)
    with folder.claim(model):
        if not (len(paths) == 1 and ((index := Path(paths[0])) / MANIFEST).exists()):
            indexed(RetrievalSettings(corpus=tuple(paths)), index := folder.index, refresh=not folder.tries)
            if corpus_changed(list(map(Path, paths)), index):
                raise UserError(f"{folder.path} holds questions from another corpus. Choose another --out.")
        folder.keep_index(read_manifest(index).identity)
        sources = Sources(index)
        if (possible := sources.estimated_count()) < least:
            raise UserError(
                f"The corpus is too small for {least:,} questions: its {sources.passages:,} passages "
                f"have about {possible:,} sentences to ask about. Add documents, or ask for fewer."
            )
        loop = _Loop(folder, count, least, possible, deadline)
        try:
            if not loop.is_over:
                stopping.run(loop.run(sources, index, model, endpoint, device))
        finally:
            folder.write_questions()
            release_gpu()
        if len(folder.kept) < least:
            raise UserError(
                f"The corpus yields too few good questions for {least:,}, from about {possible:,} possible "
                "tries. Ask for fewer, or start anew with more documents or a stronger model. "
                f"{folder.described()}"
            )
    return folder


class _Loop:
    def __init__(
        self, folder: QuestionFolder, count: int, least: int, possible: int, deadline: float
    ) -> None:
        self.folder, self.count, self.least = folder, count, least
        self.possible, self.deadline = possible, deadline
        self.duplicates = Duplicates((row["question"], row["answer"]) for row in folder.kept)
        self.kinds = Counter(row["kind"] for row in folder.kept)
        self.failed: list[Source] = []  # in a row

    @property
    def is_over(self) -> bool:
        kept, tried = len(self.folder.kept), len(self.folder.tries)
        if kept >= self.least:
            return kept >= self.count or time.monotonic() > self.deadline
        # Twice the yield so far is allowed for, so that bad luck ends no run.
        return tried >= FIRST_LOOK and 2 * kept / tried * self.possible < self.least

    async def run(
        self, sources: Sources, index: Path, model: str, endpoint: str | None, device: Device
    ) -> None:
        from actors.endpoint_client import KEY_VARIABLE

        writer, start = start_writer(model, endpoint, KEY_VARIABLE, device), time.monotonic()
        author, done = Author(writer, open_local(index)), {row["key"] for row in self.folder.tries}
        pending = (source for source in sources if source.key not in done)

        async def work(advance: Callable[[int], None]) -> None:
            while not self.is_over and (source := next(pending, None)):
                advance(await self._try(author, source))

        try:
            with progress("Good questions", self.count if math.isinf(self.deadline) else None) as advance:
                advance(len(self.folder.kept))
                async with asyncio.TaskGroup() as working:
                    for _ in range(ENDPOINT_CONCURRENCY if endpoint else LOCAL_CONCURRENCY):
                        working.create_task(work(advance))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            read, written = writer.tokens["read"], writer.tokens["written"]
            say(
                f"The writer read {read:,} tokens and wrote {written:,}, in {time.monotonic() - start:.0f} s."
            )
            await writer.close()

    async def _try(self, author: Author, source: Source) -> bool:
        """Returns whether a question was kept."""
        try:
            draft = await author.one_hop(source)
            draft = draft if draft.fault else await self._varied(author, draft, source)
        except PolicyError as error:
            self.failed.append(source)
            if len(self.failed) >= MAX_FAILED_IN_A_ROW:
                raise TrainingError(
                    f"{error} The same command goes on from the finished questions."
                ) from None
            return False
        while self.failed:  # The writer works, so it is these passages that it fails on.
            self._log(self.failed.pop(), Draft("", "", fault="was not written, since the writer failed"))
        if len(self.folder.kept) >= self.count:
            return False
        if not draft.fault and not self.duplicates.is_new(draft.question, draft.answer):
            draft = replace(draft, fault="repeats another question")
        self._log(source, draft)
        return not draft.fault

    def _log(self, source: Source, draft: Draft) -> None:
        self.folder.add({"key": source.key, "split": split_of(source.passage), **asdict(draft)})

    async def _varied(self, author: Author, draft: Draft, source: Source) -> Draft:
        """Makes a good one-hop question into a kind that is short of its share, if it can."""
        for kind, share in SHARES.items():
            if self.kinds[kind] + 1 > share * self.kinds.total():
                continue
            self.kinds[kind] += 1  # Other tries must not aim at the same place meanwhile.
            try:
                if kind == MULTI_HOP:
                    varied = await author.multi_hop(draft, source)
                else:
                    others = [row["question"] for row in self.folder.kept[-100:]]
                    varied = await author.unanswerable(draft, source, others)
            finally:
                self.kinds[kind] -= 1
            if varied:
                draft = varied
                break
        self.kinds[draft.kind] += 1
        return draft
