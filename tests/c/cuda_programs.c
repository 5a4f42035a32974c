#include "cuda_programs.h"

#include "cuda/schedule.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"

static void add_rnn_steps(Text *text) {
    enum { STEPS = 256 };
    for (int step = 0; step < STEPS; step++)
        text_add(text, "h%d = tanh(addmm(b, cat([select(x, 0, %d), h%d], 1), t(w)))\n", step + 1,
                 step, step);
    text_add(text, "output stack([");
    for (int step = 1; step <= STEPS; step++)
        text_add(text, "addmm(c, h%d, t(v))%s", step, step < STEPS ? ", " : "])\n");
}

#define ON_BOTH(variant) variant, variant

#define CONVOLUTION                                                                                \
    "input x: f32[64, 64, 256, 256]\ninput w: f32[128, 64, 3, 3]\ninput b: f32[128]\n"             \
    "output mish(mish(convolution(x, w, b)))\n"

#define MATMUL "input a: f32[4096, 4096]\ninput b: f32[4096, 4096]\noutput mm(a, b)\n"

#define HALF_LINEAR                                                                                \
    "input x: bf16[4096, 4096]\ninput w: bf16[4096, 4096]\ninput b: bf16[4096]\n"                  \
    "output gelu(addmm(b, x, t(w)))\n"

const CudaProgram cuda_programs[] = {
    {"conv2d_mish_mish", "TF32 on mma.sync", "convolve, TF32 on wgmma", CONVOLUTION, true},
    {"conv2d_mish_mish_in_float32", "bf16x6 on mma.sync", "patches, bf16x6 on wgmma", CONVOLUTION},
    {"densenet121_transition", ON_BOTH("reduce, gathering"),
     "input x: f32[128, 32, 256, 256]\ninput w: f32[64, 32, 1, 1]\n"
     "input scale: f32[32]\ninput shift: f32[32]\ninput mean: f32[32]\ninput variance: f32[32]\n"
     "norm = _native_batch_norm_legit_functional(x, scale, shift, mean, variance, true, 0.1, "
     "1e-5)\n"
     "update mean = norm.3\nupdate variance = norm.4\n"
     "output avg_pool2d(convolution(relu(norm.0), w), 2)\n",
     true},
    {"cumsum_reverse", ON_BOTH("scan along rows"),
     "input x: f32[32768, 32768]\noutput flip(cumsum(flip(x, [1]), 1), [1])\n"},
    {"vanilla_rnn_hidden", "loop, on one block", "loop, on a cluster",
     "input x: f32[256, 8, 1024]\ninput h0: f32[8, 256]\ninput w: f32[256, 1280]\n"
     "input b: f32[256]\ninput v: f32[128, 256]\ninput c: f32[128]\n",
     .add_text = add_rnn_steps},
    {"tall_skinny_matmul", ON_BOTH("short k"),
     "input a: f32[32768, 32]\ninput b: f32[32, 32768]\noutput mm(a, b)\n"},
    {"large_matmul", "bf16x6 on mma.sync", "bf16x6 on wgmma", MATMUL},
    {"large_matmul_in_tf32", ON_BOTH("TF32"), MATMUL, true},
    {"long_k_matmul", ON_BOTH("staggered"),
     "input a: f32[256, 524288]\ninput b: f32[524288, 256]\noutput mm(a, b)\n"},
    {"half_matmul", ON_BOTH("copied bfloat16 on mma.sync"), HALF_LINEAR},
    {"half_matmul_on_wgmma", "copied bfloat16 on mma.sync", "copied bfloat16 on wgmma", HALF_LINEAR,
     .tuning = "half_wgmma=1"},
    {"autocast_matmul", ON_BOTH("copied float16"),
     "input a: f16[1000, 4096]\ninput b: f32[4096, 3001]\noutput mm(a, _to_copy(b, "
     "dtype=\"f16\"))\n"},
    {"half_convolution", ON_BOTH("patches, float16 on mma.sync"),
     "input x: f16[64, 128, 56, 56]\ninput w: f16[128, 128, 3, 3]\n"
     "output relu(convolution(x, w, none, 1, 1))\n"},
    {"half_convolution_channels_last", ON_BOTH("copied bfloat16"),
     "input x: bf16[64, 28, 28, 256]\ninput w: bf16[256, 256, 3, 3]\n"
     "output permute(convolution(permute(x, [0, 3, 1, 2]), w, none, 1, 1), [0, 2, 3, 1])\n"},
    {"deep_matmul", ON_BOTH("gathering partial sums"),
     "input a: f32[100, 65536]\ninput b: f32[65536, 50]\noutput mm(a, b)\n"},
    {"pointwise", ON_BOTH("map"),
     "input x: f16[4096, 4096]\ninput b: bf16[4096]\noutput gelu(add(x, b))\n"},
    {"embedding", ON_BOTH("map"),
     "input table: f32[50000, 1024]\ninput tokens: i64[8, 2048]\noutput embedding(table, "
     "tokens)\n"},
    {"embedding_gradient", ON_BOTH("scatter"),
     "input slope: f32[8, 2048, 1024]\ninput tokens: i64[8, 2048]\n"
     "output embedding_dense_backward(slope, tokens, 50000, -1, false)\n"},
    {"column_maxima", ON_BOTH("reduce across columns"),
     "input x: f32[16384, 4096]\nfound = max(x, 0)\noutput found.0\noutput found.1\n"},
    {"softmax", ON_BOTH("passes along rows, in registers"),
     "input x: f32[4096, 8192]\noutput _softmax(x, 1)\n"},
    {"long_softmax", "reduce along rows", "passes along rows, in shared memory of a cluster",
     "input x: f32[1024, 393216]\noutput _log_softmax(x, 1)\n"},
    {"channel_softmax", ON_BOTH("passes across columns, in registers"),
     "input x: f32[64, 200, 64, 64]\noutput _softmax(x, 1)\n"},
    {"layer_norm", ON_BOTH("passes along rows, in shared memory"),
     "input x: f32[8192, 12345]\ninput w: f32[12345]\ninput b: f32[12345]\n"
     "norm = native_layer_norm(x, [12345], w, b, 1e-5)\noutput norm.0\n"},
    {"short_layer_norm", ON_BOTH("passes along rows, in registers"),
     "input x: f32[8192, 8192]\ninput w: f32[8192]\ninput b: f32[8192]\n"
     "norm = native_layer_norm(x, [8192], w, b, 1e-5)\noutput norm.0\n"},
    {"long_scan", ON_BOTH("scan along rows, looking back"),
     "input x: f32[268435456]\noutput cumsum(x, 0)\n"},
    {"strided_scan", ON_BOTH("scan across columns"),
     "input x: f32[4096, 65536]\noutput cumprod(x, 0)\n"},
    {"long_strided_scan", ON_BOTH("scan across columns, looking back"),
     "input x: f32[1048576, 64]\noutput cumsum(x, 0)\n"},
    {"causal_attention", ON_BOTH("attention, bf16x6"),
     "input x: f32[8, 12, 1000, 64]\n"
     "y = _scaled_dot_product_efficient_attention(x, x, x, none, true, 0, true)\n"
     "output y.0\noutput y.1\n"},
    {"wide_attention", ON_BOTH("attention, bf16x6"),
     "input q: f32[1, 8, 100, 128]\ninput k: f32[1, 8, 999, 128]\ninput v: f32[1, 8, 999, 128]\n"
     "input bias: f32[100, 999]\n"
     "y = _scaled_dot_product_efficient_attention(q, k, v, bias, false)\noutput y.0\n"},
    {"grouped_attention", ON_BOTH("attention, bfloat16"),
     "input q: bf16[4, 32, 2048, 128]\ninput k: bf16[4, 8, 2048, 128]\n"
     "input v: bf16[4, 8, 2048, 128]\n"
     "y = _scaled_dot_product_flash_attention(q, k, v, 0, true)\noutput y.0\n"},
    {"varying_product", "bf16x6 on mma.sync", "bf16x6 on wgmma",
     "size n\ninput x: f32[n, 1024]\ninput w: f32[4096, 1024]\noutput gelu(mm(x, t(w)))\n",
     .n = 5001},
    {"varying_half_products", ON_BOTH("copied bfloat16"),
     "size n\ninput x: bf16[n, 1024]\ninput w: bf16[4096, 1024]\ny = gelu(mm(x, t(w)))\noutput "
     "y\noutput mm(t(y), x)\n",
     .n = 5001},
    {"varying_batch_of_images", "patches", "convolve, TF32 on wgmma",
     "size n\ninput x: f32[n, 64, 56, 56]\ninput w: f32[64, 64, 3, 3]\ninput v: f32[128, 64, 3, "
     "3]\ninput d: f32[128, 1, 3, 3]\n"
     "output convolution(convolution(relu(convolution(x, w, padding=1)), v, stride=2), d, "
     "groups=128)\n",
     true, .n = 40},
    {"varying_rows", ON_BOTH("passes along rows, in registers"),
     "size n\ninput x: f32[n, n]\noutput _softmax(x, 1)\noutput cumsum(x, 1)\noutput sum(x, [0])\n",
     .n = 3001},
    {"varying_steps", ON_BOTH("loop"),
     "size n\ninput x: f32[n, n, 64]\ninput h: f32[1, n, 128]\ninput w: f32[512, 64]\ninput u: "
     "f32[512, 128]\n"
     "y = rnn(\"lstm\", x, [h, h], [w, u], false, 1, false)\noutput y.0\n",
     .n = 100},
    {0},
};

/* As PyTorch's allocator gives them. */
static const balun_layout *aligned_layouts(Arena *arena, int count) {
    balun_layout *layouts = NEW_ARRAY(arena, balun_layout, count);
    for (int i = 0; i < count; i++)
        layouts[i].alignment = 16;
    return layouts;
}

const char *program_text(Arena *arena, const CudaProgram *program) {
    Text text = {.arena = arena};
    text_add(&text, "balun 1\n%s", program->text);
    if (program->add_text)
        program->add_text(&text);
    return text.chars;
}

static Schedule schedule_for(Arena *arena, const CudaProgram *program, bool hopper, int64_t n) {
    Program parsed = {.arena = arena};
    program_parse(&parsed, program_text(arena, program));

    const balun_options options = {.device = BALUN_CUDA,
                                   .sizes = &(balun_binding){"n", n},
                                   .size_count = n != 0,
                                   .sizes_vary = n != 0,
                                   .inputs = aligned_layouts(arena, parsed.inputs.count),
                                   .outputs = aligned_layouts(arena, parsed.outputs.count),
                                   .tf32_matmul = program->tf32,
                                   .tf32_convolution = program->tf32};
    Graph *graph = NEW(arena, Graph);
    graph->arena = arena;
    lower_program(&parsed, &options, graph);

    const Gpu gpu = hopper ? (Gpu){132, 227 * 1024, true, program->tuning}
                           : (Gpu){108, 163 * 1024, false, program->tuning};
    rewrite_graph(graph, cuda_loop_capacity(&gpu));
    Schedule schedule = {.plan = plan_graph(graph, (Judge){cuda_objection, &gpu})};
    for (int i = 0; i < schedule.plan->kernels.count; i++)
        cuda_schedule(&gpu, &schedule, schedule.plan->kernels.items[i]);
    return schedule;
}

Schedule schedule_program(Arena *arena, const CudaProgram *program, bool hopper) {
    const Schedule schedule = schedule_for(arena, program, hopper, program->n);
    if (!program->n)
        return schedule;
    const Schedule other = schedule_for(arena, program, hopper, program->n + 16);
    REQUIRE(other.sources.count == schedule.sources.count);
    for (int i = 0; i < schedule.sources.count; i++) {
        Source *source = (Source *)schedule.sources.items[i];
        REQUIRE(source_same_pattern(source, other.sources.items[i]));
        *source = source_widened(arena, other.sources.items[i], source);
    }
    return schedule;
}

const Launch *first_launch_of(const Schedule *schedule, int source) {
    const Launch *launch = schedule->launches.items;
    while (launch->source != schedule->sources.items[source])
        launch++;
    return launch;
}
