#ifndef BALUN_SIMULATOR_STATISTICS_H
#define BALUN_SIMULATOR_STATISTICS_H

/* What the simulated driver has been asked to do. It exports one, as sim_statistics. */
typedef struct Statistics {
    int plain_launches, graphs_instantiated, graph_launches, node_updates;
    int live_graphs;    /* Instances included. */
    int kernels_run[2]; /* On each device. */
} Statistics;

#endif
