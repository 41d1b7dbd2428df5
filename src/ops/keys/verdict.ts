/**
 * A verdict, with the response or the value that it gives. People read and type a value as JSON text, in which what
 * JSON lacks is tagged, as it is in the store.
 */

import { messageOf } from '../../engine/events.js'
import { toFlag } from '../../engine/options.js'
import type { Parts } from '../../engine/parts.js'
import { decodeValue, encodeValue, jsonIn, jsonPayload, TAG, taggedPayload } from '../../engine/work/values.js'
import { isJson, textOf } from '../../fingerprint/json-text.js'
import { packResponse, type ResponseInput, toResponse } from '../../http/response.js'
import { type KeyRecord, stepInDoubt, WHOLE } from '../../model/record.js'
import type { Verdict as SealedVerdict } from '../../model/verdicts.js'
import type { ChangeOptions } from './changes.js'

/** "Not executed" asserts that the work had no effect and never can. */
export type Verdict =
  | { readonly outcome: 'executed'; readonly response: ResponseInput }
  | {
      readonly outcome: 'not-executed'
      /** The provider remembers a failure under the old id, so the next run gets a new one. */
      readonly newId?: boolean | undefined
    }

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
  options: ResolveOptions,
  now: number,
): Promise<SealedVerdict> {
  const { by, reason, force, attemptId, step: named, dryRun } = options
  if (
    verdict.outcome !== 'not-executed' &&
    (verdict.outcome !== 'executed' || !('value' in verdict || 'json' in verdict || verdict.response))
  ) {
    throw new TypeError(
      "A verdict is { outcome: 'executed' } with a response or a value, or { outcome: 'not-executed' }",
    )
  }
  const newId = asksForNewId(verdict)
  if (!newId && [verdict, options].some((given) => 'newId' in given && given.newId)) {
    throw new TypeError("newId belongs in a verdict of not executed: write { outcome: 'not-executed', newId: true }")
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
    newId,
  }
}

export function asksForNewId(verdict: KeyVerdict): boolean {
  return verdict.outcome === 'not-executed' && toFlag('newId', verdict.newId)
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

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|\d[\d.eE+-]*/g
const BIGINT_EXAMPLE = `{"${TAG}":"bigint","content":"100"}`

export function jsonOfValue(value: unknown): string {
  return jsonIn(encodeValue(value))
}

export function hasTags(json: string): boolean {
  return json.includes(`"${TAG}"`)
}

/** Throws unless the code would get just what the text says. Empty text is no value. */
export function payloadOfJson(json: string): Uint8Array {
  try {
    if (json !== '') JSON.parse(json)
  } catch (error) {
    throw new TypeError(`The value is not valid JSON (${messageOf(error)}): correct it, and put text in double quotes`)
  }
  for (const [token] of json.matchAll(STRING_OR_NUMBER)) {
    if (token.startsWith('"') || digitsOf(token) === digitsOf(`${Number(token)}`)) continue
    throw new RangeError(
      `The code would read the number ${token.slice(0, 40)} as ${Number(token)}: write it in quotes, or as a BigInt like ${BIGINT_EXAMPLE}`,
    )
  }
  if (!hasTags(json)) return jsonPayload(json)
  if (hasSoundTags(json)) return taggedPayload(json)
  throw new TypeError(`The value has a "${TAG}" tag that cannot be read: write it like ${BIGINT_EXAMPLE}`)
}

/** The significant digits of a number, however it is spelled. */
function digitsOf(number: string): string {
  return number.replace(/\.|e.*/gi, '').replace(/^0+|(?<!0)0+$/g, '')
}

function hasSoundTags(json: string): boolean {
  try {
    return jsonOfValue(decodeValue(taggedPayload(json))) === JSON.stringify(JSON.parse(json))
  } catch {
    return false
  }
}
