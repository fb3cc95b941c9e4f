/* NCCL. Nothing is sent and no collective waits, but the ranks' logs show whether the calls would match. */
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

typedef struct { long id; char unused[120]; } UniqueId;
typedef struct { long id; int size, rank, splits; } Communicator;

enum { NOBODY = -1, NO_COLOUR = -1, SYSTEM_ERROR = 2, MOST_RANKS = 128 };

static int call(const char *name, Communicator *in, size_t count, int type, int peer) {
  note("nccl %s communicator=%ld size=%d rank=%d count=%zu type=%d peer=%d\n", name, in->id, in->size,
       in->rank, count, type, peer);
  return SUCCESS;
}

int ncclGetUniqueId(UniqueId *unique) {
  static long made;
  *unique = (UniqueId){.id = getpid() * 1000L + ++made};
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **communicator, int size, UniqueId unique, int rank) {
  *communicator = malloc(sizeof **communicator);
  **communicator = (Communicator){unique.id, size, rank};
  return call("connect", *communicator, 0, 0, NOBODY);
}

/* Each rank of `parent` posts its colour and key in shared memory, and waits for the others'. */
int ncclCommSplit(Communicator *parent, int colour, int key, Communicator **part) {
  struct { atomic_int posted; struct { int colour, key; } ranks[MOST_RANKS]; } *board;
  char name[64];
  int split = ++parent->splits;
  snprintf(name, sizeof name, "/null-gpu-%ld-%d", parent->id, split);
  int file = shm_open(name, O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof *board)) return SYSTEM_ERROR;
  board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  board->ranks[parent->rank].colour = colour;
  board->ranks[parent->rank].key = key;
  if (++board->posted == parent->size) shm_unlink(name);
  while (board->posted < parent->size) usleep(1000);

  Communicator own = {.id = (parent->id * 1009UL + split * 1000003UL + colour) % LONG_MAX};
  for (int rank = 0; rank < parent->size; rank++) {
    if (board->ranks[rank].colour != colour) continue;
    own.size++;
    own.rank += board->ranks[rank].key < key || (board->ranks[rank].key == key && rank < parent->rank);
  }
  munmap(board, sizeof *board);
  *part = colour == NO_COLOUR ? NULL : memcpy(malloc(sizeof own), &own, sizeof own);
  return call("split", parent, 0, 0, NOBODY);
}

int ncclCommGetAsyncError(Communicator *communicator, int *error) { return *error = SUCCESS; }

int ncclCommCount(Communicator *communicator, int *size) {
  *size = communicator->size;
  return SUCCESS;
}

int ncclCommUserRank(Communicator *communicator, int *rank) {
  *rank = communicator->rank;
  return SUCCESS;
}

/* The calls of a group start together. */
int ncclGroupStart(void) {
  note("group start\n");
  return SUCCESS;
}

int ncclGroupEnd(void) {
  note("group end\n");
  return SUCCESS;
}

#define BUFFERS const void *sent, void *received, size_t count, int type

int ncclAllReduce(BUFFERS, int operation, Communicator *in) {
  return call("all_reduce", in, count, type, NOBODY);
}

int ncclReduceScatter(BUFFERS, int operation, Communicator *in) {
  return call("reduce_scatter", in, count, type, NOBODY);
}

int ncclAllGather(BUFFERS, Communicator *in) { return call("all_gather", in, count, type, NOBODY); }

int ncclAlltoAll(BUFFERS, Communicator *in) { return call("all_to_all", in, count, type, NOBODY); }

int ncclBroadcast(BUFFERS, int root, Communicator *in) { return call("broadcast", in, count, type, root); }

int ncclBcast(void *buffer, size_t count, int type, int root, Communicator *in) {
  return ncclBroadcast(buffer, buffer, count, type, root, in);
}

int ncclSend(const void *buffer, size_t count, int type, int peer, Communicator *in) {
  return call("send", in, count, type, peer);
}

int ncclRecv(void *buffer, size_t count, int type, int peer, Communicator *in) {
  return call("receive", in, count, type, peer);
}
