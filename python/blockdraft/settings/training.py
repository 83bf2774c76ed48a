"""The settings that the engine trains by.

Each is also a member of the C++ `TrainSettings`, in this order, so a new one goes at the end. A default of None is
filled in from the target, the data or the machine: see src/train/config/run_config.cpp. The defaults here are the
engine's, on which C++ programs rely. Those of a new run are laid over them: see training/recipes.py.
"""

from dataclasses import dataclass
from functools import partial

from blockdraft.settings.compute import PRECISIONS
from blockdraft.settings.schema import Group, Integers, Names, Range, one_of, setting

_drafter = partial(setting, heading="Drafter", fixed=True)
_training = partial(setting, heading="Training", fixed=True)
_evaluation = partial(setting, heading="Evaluation and saving")
_workers = partial(setting, heading="Workers")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Group):
    """What `train` and `plan` alone take."""

    arch: str | None = _drafter(
        "The kind of drafter. Default: that of --init, else dflash.", None, one_of("dflash", "dflash2", "dspark")
    )
    # Its content is compared on resume, in place of its name.
    init: str | None = _drafter(
        "A drafter to start from: a Hub id, a folder, a run or a checkpoint.", None, fixed=False
    )
    layers: int | None = _drafter("The drafter's layers.", None, Range(1, 64), fallback=5)
    block_size: int | None = _drafter(
        "The anchor and the tokens drafted after it; dspark drafts one more.", None, Range(2, 32), fallback=16
    )
    window: int | None = _drafter(
        "How far back sliding layers see; 0 for no sliding layers. Default: 2048 for a hybrid target, else 0.", None
    )
    full_layers: Integers | None = _drafter("Layers with no window, as 0,4 or none. Default: the last.", None)
    causal: str | None = _drafter(
        "Layers that are causal within a block. Default: none.", None, one_of("none", "sliding", "all")
    )
    taps: Integers | None = _drafter(
        "The target's layers whose outputs are read, from 0, as 1,9,17. Default: one for each layer, evenly spread.",
        None,
    )
    mask_token_id: int | None = _drafter(
        "Fills the slots to be drafted. Default: a token with a usable embedding that the data never holds.", None
    )
    mlp_width: int | None = _drafter("The intermediate size of its MLPs. Default: the target's.", None, Range(1))

    steps: int | None = _training("Optimizer steps. Default: as many as --epochs takes.", None, Range(1, 10**9))
    epochs: float = _training("Passes over the data, unless --steps is given.", 6.0, Range(1e-6))
    batch_tokens: int = _training(
        "Packed tokens in a micro-batch. A longer row is a micro-batch by itself.", 4096, Range(2, 2**20)
    )
    anchors: int | None = _training("Blocks in a micro-batch. Default: one for every 8 tokens.", None, Range(1, 2**20))
    accumulate: int | None = _training(
        "Gradient accumulation: micro-batches in a step, over all workers. "
        "Default: 8 for a hidden size of 4096 or more, else 1.",
        None,
        Range(1, 2**16),
    )
    loss: str = _training(
        "ce, kl, tv or lk, or a mix such as ce:0.1,tv:0.9. All but ce learn from the target's distribution.", "ce"
    )
    weighting: str | None = _training(
        "How a block's slots are weighted. Default: dpace, or decay if --gamma is given.",
        None,
        one_of("decay", "dpace"),
    )
    gamma: float | None = _training(
        "Under decay, slot k weighs exp(-(k - 1) / gamma); 0 weighs all alike. Default: 7 for a block of 16.", None
    )
    optimizer: str = _training("The update rule.", "adamw", one_of("adamw", "muon"), for_new_runs="muon")
    lr: float = _training(
        "The peak learning rate.",
        6e-4,
        for_new_runs="6e-4 for adamw; 2e-3 for muon, and less above a hidden size of 576",
    )
    warmup: float = _training("The share of the steps over which the learning rate rises.", 0.04, Range(0, 1))
    weight_decay: float = _training("Decoupled weight decay.", 0.0)
    clip: float = _training("The largest norm of a step's gradient; 0 for no limit.", 1.0)

    held_out: float = _evaluation("The share of the prompts that is never trained on.", 0.02, Range(0, 0.9), fixed=True)
    eval_prompts: int = _evaluation("The most prompts to hold out and evaluate on.", 128, Range(1, 2**16), fixed=True)
    eval_tokens: int | None = _evaluation(
        "The most reply tokens to evaluate on. Default: 4096 for --held-out on the CPU, else no limit.",
        None,
        Range(16, 10**9),
    )
    eval_every: int | None = _evaluation(
        "Steps between evaluations; 0 for the first and last alone. Default: a quarter of the run, at most 1000.",
        None,
        Range(0, 10**9),
    )
    save_every: int | None = _evaluation(
        "Steps between checkpoints; 0 for the last alone. Default: a quarter of the run, at most 500.",
        None,
        Range(0, 10**9),
    )
    keep_checkpoints: int = _evaluation(
        "How many of the latest are kept, beside the one before wsd's decay.", 3, Range(1)
    )

    target_devices: Names | None = _workers(
        "One target for each entry, as cuda:0,cuda:1, or cut between layers, as cuda:0+cuda:1. Default: planned.", None
    )
    drafter_devices: Names | None = _workers("One drafter worker for each entry. Default: planned.", None)
    sync_every: int = _workers(
        "Above 1, local SGD: drafter workers train separately, and average their weights after this many steps.",
        1,
        Range(1),
        fixed=True,
    )
    chunk_anchors: int | None = _workers("Blocks whose activations exist at once. Default: planned.", None, Range(1))
    head_rows: int | None = _workers(
        "The most rows of logits that exist at once, in whole blocks. Default: planned.", None, Range(1)
    )
    cache_features: str = _workers(
        "Where to keep the target's taps for later epochs.", "none", one_of("none", "memory", "disk")
    )
    graphs: bool = _workers("Use CUDA graphs. The numbers are the same without.", True)
    deterministic: bool = _workers("Has no effect.", True, hidden=True)
    host_staging: bool = _workers(
        "Copy between GPUs through pinned host memory even where they have peer access.", False
    )
    stall_timeout: float = _workers("Seconds without progress after which the run stops.", 900.0, Range(0.1))

    target_precision: str | None = _training(
        "The precision of the target alone. Default: --precision.", None, one_of(*PRECISIONS)
    )
    recipe: str = _training(
        "Named settings that suit any target. --config and flags win over them.",
        "none",
        one_of("paper", "best", "adapt", "long", unlisted=("none",)),
    )
    schedule: str = _training(
        "The learning rate after the warm-up: a cosine to 0, constant, or constant until a linear decay at the end.",
        "cosine",
        one_of("cosine", "constant", "wsd"),
        for_new_runs="wsd",
    )
    copy_share: float = _training(
        "The share of the tokens that are exercises in copying, which the target writes.", 0.0, Range(0, 0.9)
    )
    labels: str = _training(
        "What a block learns: the data's tokens, or the target's own choices until the data departs from them.",
        "data",
        one_of("data", "target"),
        for_new_runs="data, or target with a --regenerate-share below 1",
    )
    scale_features: bool = _training(
        "Train as if every channel of the taps had the same size. The exported drafter reads them as they are.",
        False,
        for_new_runs="on",
    )
    adamw_lr_share: float = _training(
        "Under Muon, the share of --lr for what AdamW updates: the norms' gains, and all that a variant adds.",
        1.0,
        for_new_runs="0.1",
    )
    extend: bool = _training(
        "Lets the run in --out go on to other --steps or --epochs, with its optimizer's state and no new warm-up.",
        False,
        fixed=False,
    )
    patience: int = _evaluation("Ends the run after this many evaluations in a row with no gain; 0 for never.", 0)
    rope_scaling: str = _drafter(
        "keep: that of --init, else none. yarn: from the length that --init was trained at, else --batch-tokens, to "
        "the target's whole context. target: the target's own, such as Llama 3's.",
        "keep",
        one_of("keep", "none", "yarn", "target"),
    )
    head_samples: int = _training(
        "The head's backward pass sums a sample of this many tokens for each slot, with no bias. 0 sums all of them.",
        0,
        Range(0, 1024),
        for_new_runs="128",
    )
