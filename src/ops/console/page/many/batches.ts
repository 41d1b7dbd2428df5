/** One verdict on many keys, sent a batch at a time so that it can show its progress and be stopped. */
import type { KeyJson } from '../../present.js'
import { ApiError, post } from '../kit/api.js'
import { exactQueriesOf, type Filter, queryOf } from '../list/filter.js'
import { findEach } from '../list/find.js'

export interface KeyResult {
  readonly key: KeyJson
  /** In a preview, `settled` means that it would be. `failed` may or may not have been saved. */
  readonly result: 'settled' | 'already' | 'refused' | 'failed' | 'not-sent'
  readonly code: string | null
  readonly message: string | null
}

const BATCH_SIZE = 100
/** The page holds each of them, to show its result. */
const MOST_KEYS = 50_000

export async function unknownKeysMatching(filter: Filter, signal: AbortSignal): Promise<KeyJson[]> {
  const queries = [...exactQueriesOf(filter), queryOf(filter)].map((query) => ({ ...query, state: 'unknown' }))
  const { keys, isWhole } = await findEach(queries, MOST_KEYS, signal)
  if (isWhole) return [...keys]
  throw new Error(
    `More than ${MOST_KEYS.toLocaleString()} keys match. Narrow the filter, or use “unavez keys resolve”.`,
  )
}

/** It stops at `signal`, or when a batch gets no answer. The keys after that are `not-sent`. */
export async function sendInBatches(
  keys: readonly KeyJson[],
  verdict: object,
  signal: AbortSignal,
  onBatch: (size: number) => void,
): Promise<{ results: KeyResult[]; error?: ApiError }> {
  const results: KeyResult[] = []
  const rest = (): KeyResult[] => keys.slice(results.length).map((key) => resultOf(key, 'not-sent'))
  while (results.length < keys.length && !signal.aborted) {
    const batch = keys.slice(results.length, results.length + BATCH_SIZE)
    // No step is named, so a key with a step in doubt is refused: the provider knows that step by an id of its own.
    const named = batch.map(({ tenant, key, attemptId }) => ({ tenant, key, attemptId }))
    try {
      const reply = await post<{ results: KeyResult[] }>('resolve-many', { ...verdict, keys: named })
      results.push(...reply.results.map((result, index) => ({ ...result, key: batch[index] as KeyJson })))
    } catch (error) {
      if (!(error instanceof ApiError)) throw error
      if (error.leavesDoubt) results.push(...batch.map((key) => resultOf(key, 'failed')))
      return { results: [...results, ...rest()], error }
    }
    onBatch(batch.length)
  }
  return { results: [...results, ...rest()] }
}

export function resultOf(key: KeyJson, result: KeyResult['result'], code: string | null = null): KeyResult {
  return { key, result, code, message: null }
}
