"""What the manual calls each topic and case. One that is not listed is named after its test."""

import re

# In the order of the page.
TOPICS = {
    "gemm": "The plain GEMM and its spellings",
    "matmul": "Shapes, dtypes and epilogues",
    "drawn_shapes": "Drawn shapes",
    "attention": "Attention",
    "targets": "The code of other cards, run on this one",
    "workloads": "Kernels that people write",
    "spellings": "Other spellings of those kernels",
    "science": "Scientific kernels",
    "memory": "Kernels bound by memory",
    "ready_kernels": "Ready kernels bound by memory",
    "transformer": "Ready kernels of a transformer",
    "structs": "Structs",
    "host": "Costs on the host",
    "export": "Exported kernels",
    "cpu": "Native CPU code",
}

# A pattern for the whole of a test's name and parameters, and what to call the case.
CASES = {
    r"in_torch_compile\[(\d+)]": r"Inside `torch.compile`, \1^3",
    r"in_jax_jit\[(\d+)]": r"Inside `jax.jit`, \1^3",
    r"transposed\[(\w+)-AB]": r"transposed[\1-A and B]",
    r"transposed\[order-(.+)]": r"\1 transposed by `order=`",
    r"transposed\[array-(.+)]": r"\1 transposed by the array's strides",
    r"transposed\[transpose-(.+)]": r"\1 transposed by `.transpose()`",
    r"spelling_(.+)": r"\1",
    r"stream_k\[(\d.+)]": r"With `tile.stream_k`, \1",
    r"ampere\[(.+)]": r"sm_80[\1]",
    r"turing": "GEMM, sm_75",
    r"other_card\[(.+)]": r"\1",
    r"(?:thin_)?shape\[(.+)]": r"\1",
    r"drawn\[(.+)]": r"\1",
    r"dtype_exact\[(.+)]": r"\1",
    r"dtype_(.+)": r"\1",
    r"bias_gelu\[kernel]": "Bias and GELU, in a kernel of one's own",
    r"bias_gelu\[epilogue]": "Bias and GELU, by `epilogue=`",
    r"grouped\[width(\d+)-(\d+)]": r"Grouped, experts of \1x\1, \2 tokens",
    r"forward\[(\d+)-(.+)]": r"forward[length \1-\2]",
    r"backward\[(.+)]": r"Forward and backward[\1]",
    r"(int4|float4)_1_rows(.*)": r"\1 weights, 1 token\2",
    r"(int4|float4)_(\d+)_rows(.*)": r"\1 weights, \2 tokens\3",
    r"(\w+_of)\[(cross_entropy)-(\d+)]": r"\1[\2-\3 classes]",
    r"(\w+_of)\[(int4_matmul)-(\d+)]": r"\1[\2-M = \3]",
    r"(\w+_of)\[(paged_attention)-(\d+)x(\d+)]": r"\1[\2-\3 of length \4]",
    r"(\w+_of)\[(grouped_matmul)-(\d+)x(\d+)]": r"\1[\2-\3 groups of about \4]",
    r"(forward|backward)_of\[(.+)]": r"\2, \1",
    r"example\[training_step]": "The loss and gradients of `examples/transformer.py`",
    r"(\d+)_experts_(\d+)_tokens": r"\1 experts, \2 tokens",
    r"attention_192_and_128": "Attention, keys of 192 and values of 128",
    r"paged_decode_(\d+)": r"Paged decode, pages of \1",
    r"linear_attention_(\d+)": r"Linear attention, chunks of \1",
    r"attention_backward_(d\d+)_(full|causal)": r"Attention backward[\1-\2]",
    r"(latent_decode|convolution|rms_norm_backward)_(\d.*)": r"\1, \2",
    r"(?:bandwidth|ready)\[(.+)]": r"\1",
    r"odd_rows\[(\d+)-(.+)]": r"Softmax of rows of \1[\2]",
    r"drift\[(\d+)]": r"Update records of \1 bytes",
    r"drift\[(\d+)-in-(\d+)]": r"Update records of \1 bytes, padded to \2",
    r"packed_(\d+)": r"Update packed records of \1 bytes",
    r"conversion\[(to|from)_fields]": r"Records \1 an array for each field",
    r"call_(\w+)\[same]": r"Calling \1, with the same shapes",
    r"call_(\w+)\[new_tokens]": r"Calling \1, with new shapes",
    r"launch\[(\w+)-subscript]": r"A launch by `kernel[grid]`, with \1 arrays",
    r"launch\[(\w+)-launch]": r"A launch by `tile.launch`, with \1 arrays",
    r"launch_gemm\[(\w+)]": r"A launch of a GEMM, with \1 arrays",
    r"launch_tuned": "A launch of a tuned kernel",
    r"launch_on_another_stream\[(\w+)-current]": r"A launch on \1's current side stream",
    r"launch_on_another_stream\[(\w+)-given]": r"A launch on a \1 stream passed to it",
    r"launch_new_shapes": "A launch with new shapes",
    r"launch_new_shapes_gemm": "A launch of a GEMM with new shapes",
    r"check_of_globals": "The check of a kernel's globals, in each launch",
    r"round_trip\[to_device]": "To the GPU and back, by `to_device`",
    r"round_trip\[staged]": "To the GPU and back, in a launch on NumPy arrays",
    r"compile\[(\w+)-first]": r"Compiling \1, as a process's first kernel",
    r"compile\[(\w+)-later]": r"Compiling \1, after another kernel",
    r"import": "`import tile`, after NumPy",
}

PHRASES = {
    r"(gemm|gelu|fft|tma|csr|fp[48]|nvfp4|mxfp[48])": lambda word: word[0].upper(),
    r"d(\d+)": r"head size \1",
    r"(bf|fp?)(16|32|64)": lambda word: ("bfloat" if word[1] == "bf" else "float") + word[2],
    "(with|under) (while|if)": r"\1 `\2`",
    "weights first": "(weights on the left)",
    "alpha beta": "alpha AB + beta C",
    "bias GELU": "bias and GELU",
    "bias relu": "bias and ReLU",
    "rms norm": "RMSNorm",
    "layer norm": "LayerNorm",
    "swiglu": "SwiGLU",
    "rope": "RoPE",
    "spmv": "SpMV",
    "fft": "FFT",
    "(n|k) (body|means)": r"\1-\2",
    "min plus": "min-plus product",
    r"stencil (\d+)": r"stencil of \1 points",
    r"means (\d+)": r"means in \1 dimensions",
    "boltzmann": "Boltzmann",
    "carlo": "Carlo",
    "nbody": "n-body",
    "(stream|split) k": r"\1-K",
    "short k": "short K",
    r"sm (\d+)": r"`sm_\1`",
    "k contiguous": "K contiguous",
    "torch": "PyTorch",
    "cupy": "CuPy",
}


def topic_title(topic):
    return TOPICS.get(topic) or _in_words(topic)


def case_title(name):
    """`gemm_tile_size[bf16-128x128]` is "GEMM tile size, bfloat16, 128x128"."""
    if " " in name.partition("[")[0]:  # it was named for people
        return name[0].upper() + name[1:]
    for pattern, title in CASES.items():
        if found := re.fullmatch(pattern, name):
            name = found.expand(title)
    return _in_words(name)


def _in_words(name):
    pieces = re.split("(`.*?`)", name)  # code stays as it is
    for place in range(0, len(pieces), 2):
        text = re.sub(r"\[|(?<=\w)-(?=\w)", ", ", pieces[place]).replace("]", "").replace("_", " ")
        for pattern, phrase in PHRASES.items():
            text = re.sub(rf"\b{pattern}\b", phrase, text)
        pieces[place] = text
    title = "".join(pieces)
    starts_with_dtype = re.match(r"[a-z]+\d", title)
    return title if starts_with_dtype else title[0].upper() + title[1:]
