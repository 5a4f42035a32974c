/* The stored format of a model (docs/deployment.md), which every later Balun must read. */
#ifndef BALUN_MODEL_STORED_H
#define BALUN_MODEL_STORED_H

#include "model/weights.h"

#define MANIFEST_FILE "model.json"
#define PROGRAM_FILE "program.txt"
#define WEIGHTS_FILE "weights.safetensors"
#define CHECKSUMS_FILE "checksums"
#define KERNELS_FOLDER "kernels"

enum { MODEL_FORMAT = 1, MOST_SIZES = 8 };

/* Of every tensor that a model's CUDA kernels see, so that they can load vectors. */
enum { CUDA_ALIGNMENT = 16 };

/* One input of the program. */
typedef struct Slot {
    const Weight *weight; /* Null if the caller gives it. */
    bool updated;
    /* For each axis that varies, which of the signature's sizes it is. */
    unsigned char size_of_axis[BALUN_MAX_RANK];
} Slot;

typedef struct StoredModel {
    const balun_program *program;
    balun_signature signature;
    bool tf32_matmul, tf32_convolution;
    Slot *slots;
    int slot_count;
    const int *slot_of_input;     /* By the signature's inputs. */
    Bytes manifest, program_text; /* Only for stored_write. */
} StoredModel;

/* Checks all of it. The arena owns the result. */
StoredModel *stored_read(Arena *arena, const Folder *folder);

/* Likewise, of a model that is still to be written. Its weights stay the caller's. */
StoredModel *stored_describe(Arena *arena, const balun_program *program,
                             const balun_save_options *options);
void stored_write(Arena *arena, const Folder *folder, const StoredModel *model);

/* What every compile of a model starts from, so that a loader plans just what its export did.
 * `addresses` has each weight's on the device; without them the options are only good to plan. */
balun_options options_for_model(Arena *arena, const StoredModel *model, balun_device device,
                                void *const *addresses);

/* Gives the signature's sizes these values, in `bindings`. */
void bind_sizes(balun_options *options, const balun_signature *signature, const int64_t *values,
                balun_binding bindings[static MOST_SIZES]);

#endif
