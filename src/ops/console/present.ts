/** Keys, steps and responses as the command line and the console's API both show them. */
import { inspect } from 'node:util'
import { messageOf } from '../../engine/events.js'
import type { KeyInfo, StepInfo } from '../../engine/key-info.js'
import { textOf } from '../../fingerprint/json-text.js'
import { type ResponseHeaders, toResponse } from '../../http/response.js'
import type { ErrorKind, HistoryEntry } from '../../model/record.js'
import { hasUnhandledContradiction } from '../../model/record.js'
import type { Keys, KeyVerdict } from '../keys/keys.js'
import { hasTags, jsonOfValue } from '../keys/verdict.js'
import { bodyText } from './body-text.js'
import { type Resumer, resumerOf } from './summary.js'

const LONGEST_VALUE_TEXT = 2000
const LONGEST_BODY_TEXT = 20_000

type Dated<Entry> = Entry extends unknown ? Omit<Entry, 'at'> & { readonly at: string } : never

export interface KeyJson extends Pick<KeyInfo, 'tenant' | 'key' | 'state' | 'operationId' | 'labels' | 'stored'> {
  /** A late result went against a verdict or a rejection, so the work may have run twice. */
  readonly contradicted: boolean
  readonly markedTaken: boolean
  /** The work, or its step in doubt, is known to have had its effect, so nobody can free it. */
  readonly hadEffect: boolean
  /** Its attempt ran in observe mode, so the provider may never have got the operation id. */
  readonly observed: boolean
  /** New at every write. A change that names it is refused if the key has been written since. */
  readonly revision: number
  readonly cause: string | null
  readonly error: ErrorKind | null
  readonly kind: 'http' | 'once' | null
  readonly source: string | null
  readonly route: string | null
  readonly request: string | null
  readonly attemptId: string | null
  readonly claimedAt: string
  readonly unknownSince: string | null
  readonly graceEndsAt: string | null
  /** Null while the key is open. */
  readonly expiresAt: string | null
  readonly steps: readonly StepJson[]
  readonly stepInDoubt: string | null
  /** What a verdict on this key would settle. `result`: it was executed, and its response or value is missing. */
  readonly verdictOn: 'step' | 'key' | 'result' | null
  /** What takes an open key further, once nothing holds it. */
  readonly resumedBy: Resumer | null
  readonly resumesAt: string | null
  readonly history: readonly Dated<HistoryEntry>[]
}

export interface StepJson extends Pick<StepInfo, 'name' | 'id' | 'state'> {
  readonly startedAt: string
  readonly error: ErrorKind | null
}

/** `json` is whole, and is what a verdict would take. `text` is for people, and may be cut. */
type ValueJson = { readonly json: string; readonly text: string } | { readonly error: string } | null

/** A key with all that it stores, but for a defined operation's input. */
export interface KeyDetail extends KeyJson {
  readonly steps: readonly (StepJson & { readonly value: ValueJson })[]
  readonly response: ResponseJson
}

export type ResponseJson =
  | {
      readonly status: number
      readonly headers: ResponseHeaders
      readonly body: string
      readonly encoding: 'utf8' | 'base64'
      /** For people: the body, decompressed and read in its charset. It may be cut. Null if it is not text. */
      readonly text: string | null
    }
  | { readonly error: string }
  | null

export const iso = (time: number): string => new Date(time).toISOString()

export function keyJson(info: KeyInfo): KeyJson {
  const { tenant, key, state, operationId, labels, stored, attempt } = info
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    contradicted: hasUnhandledContradiction(info),
    markedTaken: info.markedTaken,
    hadEffect: info.hadEffect,
    observed: attempt?.wasObserved ?? false,
    revision: info.revision,
    cause: info.cause ?? null,
    error: info.error ?? null,
    kind: attempt?.kind ?? null,
    source: attempt?.source ?? null,
    route: attempt?.route ?? null,
    request: info.request ?? null,
    attemptId: attempt?.id ?? null,
    claimedAt: iso(info.claimedAt),
    unknownSince: info.unknownSince === undefined ? null : iso(info.unknownSince),
    graceEndsAt: attempt ? iso(attempt.graceEndsAt) : null,
    expiresAt: info.expiresAt === Infinity ? null : iso(info.expiresAt),
    stored,
    steps: info.steps.map((step) => ({ ...step, startedAt: iso(step.startedAt), error: step.error ?? null })),
    stepInDoubt: info.stepInDoubt ?? null,
    verdictOn: verdictOn(info),
    resumedBy: state === 'completed' || state === 'released' ? null : resumerOf(info),
    resumesAt: info.resumesAt === undefined ? null : iso(info.resumesAt),
    history: info.history.map((entry) => ({ ...entry, at: iso(entry.at) })),
  }
}

export function verdictOn({ state, stepInDoubt, attempt }: KeyInfo): KeyJson['verdictOn'] {
  if (stepInDoubt !== undefined) return 'step'
  if (state === 'unknown') return 'key'
  return state === 'completed' && attempt ? 'result' : null
}

/** A missing secret hides the response and the values, not the key. */
export async function keyDetail(keys: Keys, info: KeyInfo): Promise<KeyDetail> {
  const key = keyJson(info)
  const openers = key.steps.length > 0 ? await keys.stepValues(info) : undefined
  const steps = await Promise.all(
    key.steps.map(async (step) => ({ ...step, value: await valueJson(openers?.get(step.name)) })),
  )
  return { ...key, steps, response: await responseJson(keys, info) }
}

async function valueJson(open: (() => Promise<unknown>) | undefined): Promise<ValueJson> {
  try {
    const value = await open?.()
    if (value === undefined) return null
    const json = jsonOfValue(value)
    const text = hasTags(json) ? inspect(value, { depth: 20, breakLength: Infinity, compact: true }) : json
    return { json, text: cut(text, LONGEST_VALUE_TEXT) }
  } catch (error) {
    return { error: messageOf(error) }
  }
}

async function responseJson(keys: Keys, info: KeyInfo): Promise<ResponseJson> {
  try {
    const response = info.stored === 'nothing' ? undefined : await keys.response(info)
    if (!response) return null
    const { status, headers, body } = response
    const [exact, text] = [textOf(body), await bodyText(response)]
    return {
      status,
      headers,
      body: exact ?? Buffer.from(body).toString('base64'),
      encoding: exact === undefined ? 'base64' : 'utf8',
      text: text === undefined ? null : cut(text, LONGEST_BODY_TEXT),
    }
  } catch (error) {
    return { error: messageOf(error) }
  }
}

/** What an "executed" verdict would store, on one line, for whoever is about to agree to it. */
export async function resultLine(verdict: KeyVerdict): Promise<string | undefined> {
  if (verdict.outcome === 'not-executed') return undefined
  if ('json' in verdict) return cut(verdict.json, LONGEST_VALUE_TEXT)
  if ('value' in verdict) return cut(jsonOfValue(verdict.value), LONGEST_VALUE_TEXT)
  const response = toResponse(verdict.response)
  const headers = Object.entries(response.headers).map(([name, value]) => `[${name}: ${value}]`)
  const text = cut((await bodyText(response))?.trim() ?? '(binary)', LONGEST_VALUE_TEXT)
  return [response.status, ...headers, text].join(' ').trimEnd()
}

function cut(text: string, longest: number): string {
  return text.length > longest ? `${text.slice(0, longest)}…` : text
}
