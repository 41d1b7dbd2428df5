import type { KeyRecord } from '../../model/record.js'
import type { RowWrite } from './store.js'

/**
 * The record as a read would give it, once the store has written its row at the time `now`. Each member is named,
 * because V8 handles a spread of so many slowly, and the result of one too.
 */
export function asWritten(record: KeyRecord, row: RowWrite, isClaim: boolean, now: number): KeyRecord {
  const claimedAt = row.claimedAt ?? now
  return {
    tenant: record.tenant,
    key: record.key,
    state: record.state,
    service: record.service,
    fingerprint: record.fingerprint,
    rules: record.rules,
    unique: record.unique,
    operationId: record.operationId,
    keepsId: record.keepsId,
    earlierRequests: record.earlierRequests,
    startedOver: record.startedOver,
    pinned: record.pinned,
    attempt: isClaim && record.attempt ? { ...record.attempt, startedAt: now } : record.attempt,
    doubt: record.doubt,
    effectReported: record.effectReported,
    verdicts: record.verdicts,
    followUp: record.followUp,
    restarts: record.restarts,
    input: record.input,
    effects: record.effects,
    trail: record.trail,
    hasOldStepIds: record.hasOldStepIds,
    definition: record.definition,
    signals: record.signals,
    cancel: record.cancel,
    batches: record.batches,
    hadEffect: record.hadEffect,
    lostRun: record.lostRun,
    payload: record.payload,
    answer: record.answer,
    labels: record.labels,
    request: record.request,
    history: record.history,
    isEventful: record.isEventful,
    revision: row.revision,
    claimedAt,
    writtenAt: now,
    expiresAt: claimedAt + row.lifetime,
  }
}
