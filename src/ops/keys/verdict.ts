import type { Parts } from '../../engine/parts.js'
import { encodeValue } from '../../engine/work/values.js'
import { isJson, textOf } from '../../fingerprint/json-text.js'
import { packResponse, type ResponseInput, toResponse } from '../../http/response.js'
import { type KeyRecord, stepInDoubt, WHOLE } from '../../model/record.js'
import type { Verdict as SealedVerdict } from '../../model/verdicts.js'
import type { ChangeOptions } from './changes.js'
import { payloadOfJson } from './value-json.js'

/** "Not executed" asserts that the work had no effect and never can. */
export type Verdict =
  { readonly outcome: 'executed'; readonly response: ResponseInput } | { readonly outcome: 'not-executed' }

/** On a step, or on a key of `once`, "executed" gives the value that the work would have returned, or its JSON text. */
export type KeyVerdict =
  | Verdict
  | { readonly outcome: 'executed'; readonly value: unknown }
  | { readonly outcome: 'executed'; readonly json: string }

type Executed = Extract<KeyVerdict, { outcome: 'executed' }>

export interface ResolveOptions extends ChangeOptions {
  /** Accepts "not executed" before the grace period ends, or against a late result. */
  readonly force?: boolean | undefined
  /** The attempt that was looked into. The verdict is refused if the key has had another since. */
  readonly attemptId?: string | undefined
  /** The step that was looked into. The verdict is refused if another is in doubt. Default: the one in doubt. */
  readonly step?: string | undefined
}

/** Checks a verdict against its record, and seals its payload as the attempt would have. */
export async function sealedVerdict(
  { payloads }: Pick<Parts, 'payloads'>,
  record: KeyRecord,
  verdict: KeyVerdict,
  { by, reason, force, attemptId, step: named, dryRun }: ResolveOptions,
  now: number,
): Promise<SealedVerdict> {
  if (
    verdict.outcome !== 'not-executed' &&
    (verdict.outcome !== 'executed' || !('value' in verdict || 'json' in verdict || verdict.response))
  ) {
    throw new TypeError(
      "A verdict is { outcome: 'executed' } with a response or a value, or { outcome: 'not-executed' }",
    )
  }
  const step = named ?? stepInDoubt(record)?.name
  const plain = verdict.outcome === 'executed' ? payloadOf(record, verdict, step, named !== undefined) : undefined
  return {
    outcome: verdict.outcome,
    payload: plain && (await payloads.saveForVerdict(record, step ?? WHOLE, plain, dryRun)),
    step,
    attemptId: attemptId ?? record.doubt?.attemptId ?? record.attempt?.id ?? '',
    askedAt: now,
    by,
    reason,
    force: force === true,
  }
}

function payloadOf(record: KeyRecord, verdict: Executed, step: string | undefined, isStepNamed: boolean): Uint8Array {
  const kind = record.attempt?.terms.kind
  if (step === undefined && kind !== 'once') {
    if ('response' in verdict) return packResponse(toResponse(verdict.response))
    if (kind === 'http')
      throw new TypeError('This key belongs to a route, so give the response that its retries get, not a value')
  }
  // A response that was meant for the whole request would be handed to the code after the step, as the step's value.
  if (step !== undefined && kind === 'http' && !isStepNamed && 'response' in verdict) {
    throw new TypeError(`Only the step "${step}" of this key is in doubt: give the value of that step, not a response`)
  }
  return valueIn(verdict, step)
}

function valueIn(verdict: Executed, step: string | undefined): Uint8Array {
  if ('value' in verdict) return encodeValue(verdict.value)
  if ('json' in verdict) return payloadOfJson(verdict.json)
  const text = textOf(toResponse(verdict.response).body)
  if (text !== undefined && (text === '' || isJson(text))) return payloadOfJson(text)
  throw new TypeError(
    `This verdict is on ${step === undefined ? '`once`' : 'a step'}, so the body must be its value as JSON`,
  )
}
