/** Keys, steps and responses as the command line and the console's API both show them. */
import { inspect } from 'node:util'
import { messageOf } from '../../engine/events.js'
import type { KeyInfo, StepInfo } from '../../engine/key-info.js'
import { sentKeyOf } from '../../engine/storage/markers.js'
import type { KeyId } from '../../engine/storage/store.js'
import { textOf } from '../../fingerprint/json-text.js'
import { type ResponseHeaders, toResponse } from '../../http/response.js'
import type { Cancel, Definition, ErrorKind, HistoryEntry, ItemCounts, SignalProblem } from '../../model/record.js'
import { hasUnhandledContradiction, isOpen } from '../../model/record.js'
import type { Opener } from '../keys/contents.js'
import type { Keys, KeyVerdict } from '../keys/keys.js'
import type { Outlook } from '../keys/outlook.js'
import { hasTags, jsonOfValue } from '../keys/verdict.js'
import { bodyText } from './body-text.js'
import { contradictionText, unhandledIn } from './contradictions.js'
import { type Resumer, resumerOf } from './summary.js'

const LONGEST_VALUE_TEXT = 2000
const LONGEST_BODY_TEXT = 20_000

type Dated<Entry> = Entry extends unknown ? Omit<Entry, 'at'> & { readonly at: string } : never

export interface KeyJson extends Pick<KeyInfo, 'tenant' | 'key' | 'state' | 'operationId' | 'labels' | 'stored'> {
  /** The work may have run twice, or a signal has reached no wait, and nobody has handled that. */
  readonly contradicted: boolean
  /** Those that nobody has handled. With `problem`, `step` names a signal. */
  readonly contradictions: readonly {
    readonly at: string
    readonly step: string | null
    readonly problem: SignalProblem | null
    readonly text: string
  }[]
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
  /** Null while the key does not expire. */
  readonly expiresAt: string | null
  readonly steps: readonly StepJson[]
  readonly earlierRuns: readonly { readonly operationId: string; readonly steps: readonly StepJson[] }[]
  readonly definition: Definition | null
  readonly signals: readonly SignalJson[]
  /** On an open key, its steps are being undone. */
  readonly cancel: Cancel | null
  /** The keys of the batches that wait for this one. */
  readonly batches: readonly string[]
  readonly stepInDoubt: string | null
  /** What a verdict on this key would settle. `result`: it was executed, and its response or value is missing. */
  readonly verdictOn: 'step' | 'key' | 'result' | null
  /** What takes an open key further, once nothing holds it. */
  readonly resumedBy: Resumer | null
  readonly resumesAt: string | null
  readonly history: readonly Dated<HistoryEntry>[]
}

export interface StepJson extends Pick<StepInfo, 'name' | 'id' | 'formerIds' | 'kind' | 'state'> {
  readonly startedAt: string
  readonly endedAt: string | null
  readonly wakesAt: string | null
  readonly reference: string | null
  readonly counts: ItemCounts | null
  readonly error: ErrorKind | null
}

type SignalJson = Dated<KeyInfo['signals'][number]>

/** `json` is whole, and is what a verdict would take. `text` is for people, and may be cut. */
export type ValueJson = { readonly json: string; readonly text: string } | { readonly error: string } | null

/** A key with all that it stores, but for a defined operation's input. */
export interface KeyDetail extends KeyJson {
  readonly steps: readonly (StepJson & { readonly value: ValueJson })[]
  /** A signal has its value here until a wait takes it. */
  readonly signals: readonly (SignalJson & { readonly value: ValueJson })[]
  /** What a defined operation returned. */
  readonly value: ValueJson
  readonly response: ResponseJson
  /** The other keys that came with the same value of `unique`, and may have paid it. */
  readonly sameOrder: readonly string[]
}

/** What the console's page for a key is drawn from. */
export interface KeyPageJson extends KeyDetail {
  /** As the caller sent it. A request that reused a key, or followed a redirect, is stored under a longer one. */
  readonly sentKey: string
  readonly outlook: Outlook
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

const isoOrNull = (time: number | undefined): string | null => (time === undefined ? null : iso(time))

export const dated = (entry: HistoryEntry): Dated<HistoryEntry> => ({ ...entry, at: iso(entry.at) })

export function keyJson(info: KeyInfo): KeyJson {
  const { tenant, key, state, operationId, labels, stored, attempt } = info
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    contradicted: hasUnhandledContradiction(info),
    contradictions: unhandledIn(info.history).map((entry) => ({
      at: iso(entry.at),
      step: entry.step ?? null,
      problem: entry.problem ?? null,
      text: contradictionText(entry),
    })),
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
    unknownSince: isoOrNull(info.unknownSince),
    graceEndsAt: attempt ? iso(attempt.graceEndsAt) : null,
    expiresAt: info.expiresAt === Infinity ? null : iso(info.expiresAt),
    stored,
    steps: info.steps.map(stepJson),
    earlierRuns: info.earlierRuns.map((run) => ({ ...run, steps: run.steps.map(stepJson) })),
    definition: info.definition ?? null,
    signals: info.signals.map((signal) => ({ ...signal, at: iso(signal.at) })),
    cancel: info.cancel ?? null,
    batches: info.batches,
    stepInDoubt: info.stepInDoubt ?? null,
    verdictOn: verdictOn(info),
    resumedBy: isOpen(info) ? resumerOf(info) : null,
    resumesAt: isoOrNull(info.resumesAt),
    history: info.history.map(dated),
  }
}

function stepJson(step: StepInfo): StepJson {
  const { reference = null, counts = null, error = null } = step
  const times = { startedAt: iso(step.startedAt), endedAt: isoOrNull(step.endedAt), wakesAt: isoOrNull(step.wakesAt) }
  return { ...step, ...times, reference, counts, error }
}

/** The id to ask the provider about, if a step is in doubt. No provider has seen that of a wait. */
export function idInDoubt({ steps, stepInDoubt }: KeyJson): string | undefined {
  return steps.find(({ name, kind }) => name === stepInDoubt && kind !== 'signal')?.id
}

export function verdictOn({ state, stepInDoubt, attempt }: KeyInfo): KeyJson['verdictOn'] {
  if (stepInDoubt !== undefined) return 'step'
  if (state === 'unknown') return 'key'
  return state === 'completed' && attempt ? 'result' : null
}

/** A missing secret hides the response and the values, not the key. */
export async function keyDetail(keys: Keys, info: KeyInfo): Promise<KeyDetail> {
  const key = keyJson(info)
  const values = key.steps.length + key.signals.length > 0 || key.definition ? await keys.values(info) : undefined
  const steps = await Promise.all(
    key.steps.map(async (step) => ({ ...step, value: await valueJson(values?.steps.get(step.name)) })),
  )
  const signals = await Promise.all(
    key.signals.map(async (signal) => ({
      ...signal,
      value: await valueJson(signal.fate === 'kept' ? values?.signals.get(signal.name) : undefined),
    })),
  )
  const [value, response] = [await valueJson(values?.result), await responseJson(keys, info)]
  return { ...key, steps, signals, value, response, sameOrder: await keys.keysOfSameOrder(info) }
}

export async function keyPageJson(keys: Keys, id: KeyId): Promise<KeyPageJson | undefined> {
  const [info, outlook] = await Promise.all([keys.get(id), keys.outlook(id)])
  return info && outlook && { ...(await keyDetail(keys, info)), sentKey: sentKeyOf(info.key), outlook }
}

async function valueJson(open: Opener | undefined): Promise<ValueJson> {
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
