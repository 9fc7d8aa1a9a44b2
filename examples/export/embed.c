// Embeds token ids with the MiniLM that export_models.py writes, and prints the embedding.
//
//     cargo build --release -p firesteel-c
//     cc examples/export/embed.c -I bindings/c/include -L target/release -l firesteel -o embed
//     LD_LIBRARY_PATH=target/release ./embed minilm.firesteel 101 7592 2088 102

#include <stdio.h>
#include <stdlib.h>

#include "firesteel.h"

enum { MOST_TOKENS = 512 };

int main(int argc, char **argv) {
    if (argc < 3 || argc - 2 > MOST_TOKENS) {
        fprintf(stderr, "usage: embed MODEL ID...\n");
        return 1;
    }
    size_t sizes[] = {1, (size_t)argc - 2};
    int64_t ids[MOST_TOKENS], mask[MOST_TOKENS];
    for (size_t i = 0; i < sizes[1]; i++) {
        ids[i] = strtoll(argv[i + 2], NULL, 10);
        mask[i] = 1;
    }
    FiresteelTensor inputs[] = {
        {FIRESTEEL_DTYPE_INT64, 2, sizes, ids},
        {FIRESTEEL_DTYPE_INT64, 2, sizes, mask},
    };

    FiresteelModel *model = NULL;
    FiresteelResults *results = NULL;
    FiresteelStatus status = firesteel_load(argv[1], 0, &model);
    if (status == FIRESTEEL_STATUS_OK) {
        status = firesteel_run(model, inputs, 2, &results);
    }
    if (status == FIRESTEEL_STATUS_OK) {
        FiresteelTensor embedding = firesteel_result(results, 0);
        for (size_t i = 0; i < embedding.sizes[1]; i++) {
            printf("%.9g\n", ((const float *)embedding.data)[i]);
        }
    } else {
        fprintf(stderr, "%s\n", firesteel_last_error());
    }
    firesteel_free_results(results);
    firesteel_free(model);
    return status != FIRESTEEL_STATUS_OK;
}
