/* A team is the TEAM threads of a block that share one reduction or scan. Its members are
 * neighbours when the data runs along the reduced axis (ALONG), and interleave with those of the
 * other teams when it runs across it, so that a warp's accesses are contiguous either way. */
#ifndef BALUN_CUDA_KERNELS_SQUADS_CUH
#define BALUN_CUDA_KERNELS_SQUADS_CUH

constexpr int TEAMS = THREADS / TEAM;
constexpr int MEMBER_STRIDE = ALONG ? 1 : TEAMS;
constexpr int SQUAD = at_least(1, at_most(WARP / MEMBER_STRIDE, TEAM)); /* Members in one warp. */
constexpr int SQUADS = TEAM / SQUAD;

#endif
