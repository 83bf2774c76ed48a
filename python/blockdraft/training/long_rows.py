"""What `plan` expects of the rows that are a micro-batch by themselves: long ones, and trees."""

from dataclasses import dataclass

import numpy as np

from blockdraft.data.estimate import RowSizes
from blockdraft.engine import engine


@dataclass(frozen=True)
class LongRows:
    """Sums over an epoch."""

    micro_batches: float = 0
    row_tokens: float = 0
    run_tokens: float = 0  # with each shared one counted once
    far_keys: float = 0  # that the tokens see beyond what they would in a micro-batch
    anchor_sets: float = 0  # of --anchors each
    largest: int = 0  # in tokens

    def seconds(self, rates: dict[str, float]) -> float:
        target = self.run_tokens * rates["token_seconds"] + self.far_keys * rates["key_seconds"]
        return target + self.anchor_sets * rates["anchors_seconds"]


def long_rows_of(sizes: list[RowSizes], batch_tokens: int) -> LongRows:
    if not sizes:
        return LongRows()
    length, trained, shared = np.concatenate([each.rows for each in sizes]).astype(float).T
    times = np.concatenate([np.full(len(each.rows), each.times) for each in sizes])
    shared *= shared >= engine.least_shared_tokens(batch_tokens)
    starts = np.flatnonzero(shared == 0)
    columns = (length, length - shared, (length**2 - shared**2) / 2, trained)
    row_tokens, run_tokens, keys, trained = (np.add.reduceat(column, starts) for column in columns)
    times = times[starts] * ((run_tokens > batch_tokens) | (run_tokens < row_tokens))
    return LongRows(
        micro_batches=float(times.sum()),
        row_tokens=float(times @ row_tokens),
        run_tokens=float(times @ run_tokens),
        far_keys=float(times @ np.maximum(keys - run_tokens * batch_tokens / 2, 0)),
        anchor_sets=float(times @ np.ceil(trained / batch_tokens)),
        largest=int(np.maximum(run_tokens, batch_tokens + 1)[times > 0].max(initial=0)),
    )
