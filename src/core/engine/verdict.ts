import { type ResponseInput, toResponse } from '../../http/response.js'
import type { KeyRecord, Snapshot } from '../model/record.js'
import { current, type Ruling, settle } from '../model/transitions.js'
import type { Written } from '../storage/records.js'
import type { Context } from './context.js'

/** "Not executed" asserts that the attempt had no effect and never can. */
export type Verdict =
  { readonly outcome: 'executed'; readonly response: ResponseInput } | { readonly outcome: 'not-executed' }

/** Checks a verdict on this record, and seals its response as the attempt would have. */
export function endingOf({ vault }: Context, record: KeyRecord, verdict: Verdict): Ruling['ending'] {
  if (verdict.outcome === 'not-executed') return { outcome: 'not-executed' }
  if (verdict.outcome !== 'executed' || !verdict.response) {
    throw new TypeError("A verdict is { outcome: 'executed', response } or { outcome: 'not-executed' }")
  }
  const response = toResponse(verdict.response)
  if (record.attempt?.kind === 'once' && response.body.length > 0) {
    try {
      JSON.parse(new TextDecoder().decode(response.body))
    } catch {
      throw new TypeError('This key belongs to `once`, so the body must be its value as JSON')
    }
  }
  return { outcome: 'executed', response: vault.seal(record, response, record.attempt?.secretId) }
}

/** The verdict and its history entry are one conditional write, so of two verdicts only one can win. */
export async function applyRuling({ records, events }: Context, seen: Snapshot, ruling: Ruling): Promise<Written> {
  const result = await records.update(seen, (latest) => {
    const record = current(latest)
    return record && settle(record, ruling, latest.now)
  })
  const entry = result.record?.history.at(-1)
  if (result.written && result.record && entry?.type === 'verdict') {
    const { tenant, key, operationId } = result.record
    events.emit({
      type: 'verdict',
      tenant,
      key,
      operationId,
      outcome: entry.outcome,
      by: entry.by,
      forced: entry.forced,
    })
  }
  return result
}
