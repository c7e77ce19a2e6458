"""The device, precision and batch sizes for a model, in the library and in the command alike.

The sizes come from estimates of memory, which need nothing but the model's configuration.

Shapes: S source tokens, T target tokens, K beams, D the model's width, F its feed-forward width.
"""

from ..beam import Search
from ..model import Config
from . import hardware
from .devices import DTYPES, Machine
from .messages import notice
from .settings import Settings, choose, one_of

CPU_SEARCH_BYTES = 8e9  # what a search may take of a CPU's memory


def choose_machine(
    config: Config, search: Search, chosen: Settings, encoder_passes: int = 1
) -> Machine:
    """What was chosen, and for the rest what suits the device and fills it."""
    wanted = choose(Machine(), chosen)
    device = hardware.choose_device(wanted.device)
    precision, search_precision = choose_precisions(wanted.precision, device, config.family)
    max_tokens = max(1, tokens_that_fit(config, device, precision) // encoder_passes)
    decode_batch = documents_that_fit(config, device, search_precision, search)
    return Machine(
        device=device,
        precision=precision,
        max_tokens=wanted.max_tokens or max_tokens,
        decode_batch=wanted.decode_batch or decode_batch,
        compile=wanted.compile,
        search_precision=search_precision,
    )


def choose_precisions(wanted: str, device: str, family: str) -> tuple[str, str]:
    """That of training, and that of the search."""
    wanted = one_of("precision", wanted, ["auto", *DTYPES])
    fast = hardware.fast_precisions(device, family)
    if wanted == "auto":
        # A search has no gradients that need bfloat16's range, and float16 rounds far less.
        return fast[0], "fp16" if "fp16" in fast else fast[0]
    if wanted not in fast:
        notice(f"{wanted} may be very slow or overflow here. {fast[0]} suits this better.")
    return wanted, wanted


def tokens_that_fit(config: Config, device: str, precision: str) -> int:
    """The size of a micro-batch."""
    if config.from_scratch:  # cutting up so small a model's updates would only slow them
        modest = 8192
    elif config.width < 1024:
        modest = 2048
    else:
        modest = 1024
    free = hardware.free_memory(device)
    if free is None:
        return modest
    fitting = token_budget(config, precision, free)
    # A Mac shares this memory with everything else, so there it can only lower the size.
    return min(modest, fitting) if device == "mps" else fitting


def documents_that_fit(config: Config, device: str, precision: str, search: Search) -> int:
    """The size of a batch in the search."""
    free = hardware.free_memory(device)
    room = CPU_SEARCH_BYTES if free is None else 0.8 * free
    documents = 128 if device.startswith("cuda") else 32
    while documents > 1 and search_bytes(config, precision, search, documents) > room:
        documents -= 1
    return documents


# ---- The estimates. ------------------------------------------------------------------------------


def weights(config: Config) -> int:
    """Near enough: the embedding, the positions and the layers' matrices."""
    D, F = config.width, config.ff_width
    tables = (config.vocab_size + 2 * config.max_positions) * D
    encoder = config.encoder_layers * (4 * D * D + 2 * D * F)
    decoder = config.decoder_layers * (8 * D * D + 2 * D * F)
    return tables + encoder + decoder


def forward_flops(config: Config, S: float, T: float, rows: int) -> float:
    """The products that `rows` summaries of one document need, without padding."""
    D, F = config.width, config.ff_width
    encoder = config.encoder_layers * (4 * D * D + 2 * D * F + 2 * S * D)
    keys_and_values = config.decoder_layers * 2 * D * D
    decoder = config.decoder_layers * (6 * D * D + 2 * D * F + (2 * S + T) * D)
    head = D * config.vocab_size
    return 2 * (S * (encoder + keys_and_values) + rows * T * (decoder + head))


def training_bytes(config: Config, precision: str, tokens: int) -> int:
    """An upper estimate of a GPU's memory in use, with micro-batches of so many tokens."""
    size = DTYPES[precision].itemsize
    per_weight = 16  # the weight, its gradient and Adam's two moments
    if precision != "fp32":
        per_weight += size  # and its copy in the lower precision
    layer = (16 * size + 16) * config.width + (2 * size + 1) * config.ff_width
    source = max(config.encoder_layers, config.decoder_layers) * layer
    view = config.decoder_layers * layer + 24 * config.vocab_size  # the loss keeps float32 copies
    per_token = max(source, view // 2)  # a target token has two views and counts as four
    return per_weight * weights(config) + per_token * tokens


def token_budget(config: Config, precision: str, free: float) -> int:
    """The micro-batch with which training fills nine tenths of the free bytes."""
    fixed = training_bytes(config, precision, tokens=0)
    per_token = training_bytes(config, precision, tokens=1) - fixed
    return max(1, int((0.9 * free - fixed) / per_token))


def search_bytes(config: Config, precision: str, search: Search, documents: int) -> int:
    """The weights, the cache and the logits, and what the encoder holds while it reads."""
    size = DTYPES[precision].itemsize
    S, K = search.max_source_len, search.beam_size
    position = config.decoder_layers * 2 * config.width  # its keys and values in all the layers
    cache = size * position * (S + K * search.max_len)
    logits = 16 * K * config.vocab_size
    encoder = size * S * (position + 8 * config.width + 2 * config.ff_width)
    return size * weights(config) + documents * (cache + logits) + min(documents, 32) * encoder
