"""Tokenized pool rows, loaded on demand."""

from collections.abc import Callable, Iterable, Iterator

from prefsmith.core.settings.data import SplitBy
from prefsmith.curation.examples import FoldExample, remove_tie_labels
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.model.rendering import Renderer
from prefsmith.training.examples import to_examples


class ExampleLoader:
    """Tokenizes rows. Those that `load_examples` returns stay in memory for the rest of the run."""

    def __init__(self, pool: Pool, renderer: Renderer, split_by: SplitBy) -> None:
        self._pool = pool
        self._renderer = renderer
        self._split_by = split_by
        self._cache: dict[int, FoldExample | Dropped] = {}

    def load_examples(self, row_indices: IndexArray, folds: Folds) -> dict[int, FoldExample]:
        """Return the examples by pool index, without the rows that the model cannot read."""
        missing_indices = [index for index in row_indices.tolist() if index not in self._cache]
        rows, dropped_rows = remove_tie_labels(self._pool.load_rows(missing_indices)), list[Dropped]()
        examples = self.tokenize_rows(rows, dropped_rows.append, keep_unlabelled=True)
        example_by_row = {id(example.row): example for example in examples}
        remaining_dropped = iter(dropped_rows)
        for index, row in zip(missing_indices, rows, strict=True):
            self._cache[index] = example_by_row.get(id(row)) or next(remaining_dropped)
        return {
            index: example.assign_fold(folds)
            for index in row_indices.tolist()
            if isinstance(example := self._cache[index], FoldExample)
        }

    def exclude_unreadable_rows(self, exclusions: RowExclusions) -> RowExclusions:
        """Return a copy of `exclusions` that also has the rows that `load_examples` has omitted so far."""
        exclusions = exclusions.copy()
        for index, entry in self._cache.items():
            if isinstance(entry, Dropped):
                exclusions.exclude_rows(index, entry.reason, entry.detail)
        return exclusions

    def tokenize_rows(
        self, rows: Iterable[Row], on_drop: Callable[[Dropped], None], keep_unlabelled: bool = False
    ) -> list[FoldExample]:
        """Return examples with their exact prompt key and no fold. `on_drop` receives the unusable rows."""
        return list(self.iter_tokenized_rows(rows, on_drop, keep_unlabelled))

    def iter_tokenized_rows(
        self, rows: Iterable[Row], on_drop: Callable[[Dropped], None], keep_unlabelled: bool = False
    ) -> Iterator[FoldExample]:
        """Like `tokenize_rows`, without holding the examples in memory."""
        for example in to_examples(rows, self._renderer, on_drop, keep_unlabelled=keep_unlabelled):
            prompt_key = compute_prompt_key(example.pair, self._split_by)
            yield FoldExample(example.row, example.tokens, prompt_key, fold=-1)
