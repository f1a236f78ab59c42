/* The loop of safe.rs, straight on the verbs. The caller connects the queues. */

#include <infiniband/verbs.h>
#include <stdlib.h>

enum { BATCH = 16, SMALL_BYTES = 32, RECEIVE_BYTES = 64, SIGNAL_INTERVAL = 64 };
static const uint64_t SEND_ID = UINT64_MAX;

struct message {
	uint64_t words[SMALL_BYTES / 8];
};

struct echo {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	unsigned char *memory;
	uint32_t key;
	uint64_t sent, received;
	struct message messages[BATCH];
	struct ibv_sge ranges[BATCH];
	struct ibv_send_wr requests[BATCH];
};

static inline int is_numbered(const struct message *message, uint64_t number)
{
	const uint64_t *words = message->words;
	return words[0] == number && words[1] == number && words[2] == number && words[3] == number;
}

static inline int receive(struct echo *echo, uint64_t index)
{
	struct ibv_sge range = {
		(uintptr_t)(echo->memory + index * RECEIVE_BYTES), RECEIVE_BYTES, echo->key
	};
	struct ibv_recv_wr request = { .wr_id = index, .sg_list = &range, .num_sge = 1 }, *refused;
	return ibv_post_recv(echo->qp, &request, &refused);
}

/* Posts as many receives as `length` bytes hold. The state lasts as long as the process. */
struct echo *echo_new(struct ibv_qp *qp, struct ibv_mr *region, void *memory, size_t length)
{
	struct echo *echo = malloc(sizeof *echo);
	if (!echo)
		return NULL;
	*echo = (struct echo){ .qp = qp, .cq = qp->recv_cq, .memory = memory, .key = region->lkey };
	for (int i = 0; i < BATCH; i++) {
		echo->ranges[i] = (struct ibv_sge){ (uintptr_t)&echo->messages[i], SMALL_BYTES, 0 };
		echo->requests[i] = (struct ibv_send_wr){
			.wr_id = SEND_ID, .sg_list = &echo->ranges[i], .num_sge = 1, .opcode = IBV_WR_SEND
		};
	}
	for (size_t index = 0; index < length / RECEIVE_BYTES; index++) {
		if (receive(echo, index)) {
			free(echo);
			return NULL;
		}
	}
	return echo;
}

/* Posts the next 1 to BATCH messages as one list. Gives 0 or an errno. */
int echo_send(struct echo *echo, int count)
{
	struct ibv_send_wr *refused;
	for (int i = 0; i < count; i++) {
		uint64_t number = echo->sent++;
		echo->messages[i] = (struct message){ { number, number, number, number } };
		echo->requests[i].next = i + 1 < count ? &echo->requests[i + 1] : NULL;
		echo->requests[i].send_flags =
			IBV_SEND_INLINE | (echo->sent % SIGNAL_INTERVAL ? 0 : IBV_SEND_SIGNALED);
	}
	return ibv_post_send(echo->qp, echo->requests, &refused);
}

/* Polls once, and answers each message with one of its own. Gives how many there were, or -1. */
int echo_turn(struct echo *echo)
{
	struct ibv_wc entries[BATCH];
	int polled = ibv_poll_cq(echo->cq, BATCH, entries), count = 0;
	for (int i = 0; i < polled; i++) {
		uint64_t index = entries[i].wr_id;
		if (entries[i].status != IBV_WC_SUCCESS)
			return -1;
		if (index == SEND_ID)
			continue;
		const void *message = echo->memory + index * RECEIVE_BYTES;
		if (entries[i].byte_len != SMALL_BYTES || !is_numbered(message, echo->received++) ||
		    receive(echo, index))
			return -1;
		count++;
	}
	return polled < 0 || (count && echo_send(echo, count)) ? -1 : count;
}
