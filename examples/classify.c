/* Classifies a 224x224 picture, given as raw RGB bytes, with an exported ImageNet model. */
#include <balun.h>

#include <stdio.h>

int main(int argc, char **argv) {
    static unsigned char rgb[224 * 224][3];
    static float pixels[3][224 * 224], scores[1000];
    if (argc != 2 || fread(rgb, sizeof rgb, 1, stdin) != 1) {
        fprintf(stderr, "usage: classify MODEL < PICTURE.rgb\n");
        return 2;
    }
    const float mean[] = {0.485F, 0.456F, 0.406F}, deviation[] = {0.229F, 0.224F, 0.225F};
    for (int c = 0; c < 3; c++)
        for (int i = 0; i < 224 * 224; i++)
            pixels[c][i] = ((float)rgb[i][c] / 255 - mean[c]) / deviation[c];

    balun_model *model;
    const balun_tensor input = {pixels, sizeof pixels, "f32", 4, {1, 3, 224, 224}, false};
    balun_tensor output = {.data = scores, .bytes = sizeof scores};
    if (balun_model_load(argv[1], NULL, &model) ||
        balun_model_run(model, &input, 1, &output, 1, NULL)) {
        fprintf(stderr, "%s\n", balun_error_message());
        return 1;
    }
    int best = 0;
    for (int i = 1; i < output.sizes[1]; i++)
        best = scores[i] > scores[best] ? i : best;
    printf("class %d, score %.3f\n", best, scores[best]);
    balun_model_free(model);
}
