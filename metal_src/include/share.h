// What one threadgroup of attend.metal is responsible for.
//
// A column is one query of one query head. A KV head's columns go query by query, so a
// threadgroup's share of them spans few queries, and those differ in few of the tokens they see:
//
//   local position   0 .. keep  |  ...  | n_old tokens |  ...  start | n_new tokens
//   seen by          all        |  none | the earliest |  all        | the latest
//                               '-------- gap ---------'
#pragma once

#include "placement.h"

namespace kv {

struct Share {
  int row;
  int head;
  int group;        // query heads for each KV head
  int first_column; // of this KV head's
  int n_columns;
  int split;
  int start;
  int gap;
  int n_old;
  int n_new;
};

// `shape` is that of the queries, and `place` the threadgroup's position in the grid.
template <typename Shape, typename Place>
METAL_FUNC Share share_of(const device int* plan, Shape shape, Place place) {
  Share share;
  share.group = uint(shape[1]) / uint(plan[HEADS]);
#if KV_BLOCK
  // Every query has its own tokens, so a share lies within one query's columns.
  const uint n_shares = (share.group + KV_COLUMNS - 1) / KV_COLUMNS;
  const int first_head = place.x % n_shares * KV_COLUMNS;
  share.head = place.z;
  share.first_column = place.x / n_shares * share.group + first_head;
  share.n_columns = min(KV_COLUMNS, share.group - first_head);
#else
  const uint head_columns = share.group * shape[2];
  const uint n_shares = (head_columns + KV_COLUMNS - 1) / KV_COLUMNS;
  share.head = place.x / n_shares;
  share.first_column = place.x % n_shares * KV_COLUMNS;
  share.n_columns = min(KV_COLUMNS, int(head_columns) - share.first_column);
#endif
#if KV_SPLIT
  share.row = plan_row(plan, plan[ROWS])[place.y];
#else
  share.row = place.y;
#endif
  const device int* fields = plan_row(plan, share.row);
  share.split = int(place.y) - fields[FIRST_SPLIT];
#if KV_APPEND
  const int first = 0; // None of the call's tokens is in storage yet.
#else
  const int first = uint(share.first_column) / uint(share.group);
#endif
  const int last = uint(share.first_column + share.n_columns - 1) / uint(share.group);
  share.start = fields[START] + first;
  share.n_new = max(min(last + 1, fields[COUNT]) - first, 0);
  share.gap = max(share.start + min(share.n_new - plan[SPAN], 0) - plan[KEEP], 0);
  share.n_old = share.gap - max(share.start - plan[KEEP] - (plan[SPAN] - 1), 0);
  return share;
}

struct Column {
  int query_head;
  int query;
};

METAL_FUNC Column column_of(const thread Share& share, int c) {
  const uint column = share.first_column + c;
  return {share.head * share.group + int(column % uint(share.group)), int(column / uint(share.group))};
}

} // namespace kv
