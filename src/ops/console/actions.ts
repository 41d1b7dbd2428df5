/**
 * A change to one key among many. Each goes through the same rules as a change to a single key. Since nobody looks at
 * each key, a few more rules keep a stale list from freeing one.
 */
import { messageOf } from '../../engine/events.js'
import type { KeyInfo } from '../../engine/key-info.js'
import type { KeyId } from '../../engine/storage/store.js'
import { UnreadableRecordError } from '../../engine/storage/store.js'
import { toResponse } from '../../http/response.js'
import type { HistoryEntry } from '../../model/record.js'
import type { MarkOptions } from '../keys/changes.js'
import { NOT_FOUND } from '../keys/changes.js'
import type { KeyChange, Keys, KeyVerdict, Signature } from '../keys/keys.js'
import { asksForNewId } from '../keys/verdict.js'
import { iso } from './present.js'
import { latestAct, latestEntry, refusalText, type Spelling, settleSeen } from './settle.js'

export interface Action extends KeyId {
  /** Makes the change to the key as it was just read, and only while the key has that revision. */
  apply(found: KeyInfo | undefined, dryRun: boolean): Promise<Result>
}

export interface Result {
  /** `already`: the key is as the action would leave it. `failed`: the store failed, so try again. */
  readonly result: 'done' | 'already' | 'refused' | 'failed'
  readonly code?: string
  readonly message?: string
  /** The verdict came before the end of the grace period. */
  readonly forced?: boolean
  /** What had happened to the key when it was read. */
  readonly story?: string
  /** For a key that is refused, the last that a person or a late result did to it. */
  readonly latest?: HistoryEntry | undefined
}

export interface Ruling extends KeyId {
  readonly verdict: KeyVerdict
  readonly step?: string | undefined
  /** The attempt that was looked into, if that is known. */
  readonly attemptId?: string | undefined
  /** When the verdict was written down, on the store's clock. */
  readonly givenAt?: number | undefined
  /** The end of the period that was looked into. */
  readonly until?: number | undefined
}

const ALREADY: Result = { result: 'already' }
/** Background work writes a key without changing what it says, and an action then loses its swap and tries again. */
const MOST_TRIES = 4

/** Never rejects. With the `story` of a dry run, it refuses a key to which anything has happened since. */
export async function carryOut(
  keys: Keys,
  action: Action,
  { dryRun = false, story: agreed }: { readonly dryRun?: boolean | undefined; readonly story?: string | undefined },
): Promise<Result> {
  try {
    for (let tries = 1; ; tries++) {
      const found = await keys.get(action)
      const story = storyOf(found)
      agreed ??= story
      const hasChanged = story !== agreed
      const result = await action.apply(found, dryRun || hasChanged)
      if (hasChanged && result.result === 'done') {
        return refused('changed', 'This key has changed since it was checked. Look at it again.', found)
      }
      if (result.code !== 'changed' || tries === MOST_TRIES) return { ...result, story }
    }
  } catch (error) {
    if (error instanceof RangeError || error instanceof TypeError) return refused('invalid', error.message)
    if (error instanceof UnreadableRecordError) return refused('unreadable', error.message)
    const doubt = dryRun ? '' : ' The change may or may not have been saved.'
    return { result: 'failed', code: 'store-unavailable', message: `The store failed: ${messageOf(error)}.${doubt}` }
  }
}

/** `force` passes over the grace period alone. A contradiction needs a person who looks at that one key. */
export function verdictAction(
  keys: Keys,
  ruling: Ruling,
  { by, reason, force }: Signature & { readonly force: boolean },
  spelling: Spelling,
): Action {
  const { tenant, key, verdict, step, attemptId } = ruling
  async function apply(found: KeyInfo | undefined, dryRun: boolean): Promise<Result> {
    if (!found) return resultOf(NOT_FOUND, spelling)
    if (agrees(found, ruling)) {
      if (asksForNewId(verdict) && !gotNewId(found, step)) {
        return refused('not-unknown', 'This is settled already, and keeps the id that it had.', found)
      }
      if (step !== undefined || (await hasResult(keys, found, verdict))) return ALREADY
      return refused('not-unknown', 'This key is completed with another result, which it keeps.', found)
    }
    const staleness = verdict.outcome === 'not-executed' && found.cause ? whyStale(found, ruling) : undefined
    if (staleness) return refused('unknown-again', staleness, found)
    const options = { by, reason, step, attemptId, dryRun, revision: found.revision }
    const change = await settleSeen(keys, found, verdict, options, spelling)
    if (!change.done && change.refusal === 'contradicted') {
      return resultOf(change, { ...spelling, force: 'force the verdict on this key alone' })
    }
    const mayForce = force && !asksForNewId(verdict)
    if (change.done || change.refusal !== 'too-early' || !mayForce) return resultOf(change, spelling, verdict)
    const forced = await settleSeen(keys, found, verdict, { ...options, force }, spelling)
    return { ...resultOf(forced, spelling), forced: true }
  }
  return { tenant, key, apply }
}

export function freeingAction(
  keys: Keys,
  { tenant, key }: KeyId,
  options: Signature & { readonly status: number },
  spelling: Spelling,
): Action {
  async function apply(found: KeyInfo | undefined, dryRun: boolean): Promise<Result> {
    if (!found) return resultOf(NOT_FOUND, spelling)
    if (found.state === 'released') return ALREADY
    if (found.history.some(({ type }) => type === 'freed')) {
      return refused('freed-before', 'This key was freed once, and has run since. If need be, free it alone.', found)
    }
    return resultOf(await keys.free(found, { ...options, dryRun, revision: found.revision }), spelling)
  }
  return { tenant, key, apply }
}

export function markingAction(keys: Keys, { tenant, key }: KeyId, options: MarkOptions, spelling: Spelling): Action {
  async function apply(found: KeyInfo | undefined, dryRun: boolean): Promise<Result> {
    if (found?.state === 'completed') return ALREADY
    return resultOf(await keys.markTaken({ tenant, key }, { ...options, dryRun, revision: found?.revision }), spelling)
  }
  return { tenant, key, apply }
}

/** Whether nothing is left to settle, and the key's own outcome is that of the verdict. */
function agrees(found: KeyInfo, { verdict: { outcome }, step, attemptId }: Ruling): boolean {
  const isRuled = found.history.some(
    (entry) =>
      entry.type === 'verdict' &&
      entry.outcome === outcome &&
      entry.step === step &&
      entry.attemptId === (attemptId ?? entry.attemptId),
  )
  if (step !== undefined) return isRuled && found.stepInDoubt !== step && !isContradictedLast(found)
  if (outcome === 'executed') return found.state === 'completed' && found.attempt === undefined
  if (found.state === 'released') return true
  // A retry has taken the key further since this verdict freed it.
  return isRuled && found.state !== 'unknown' && !isContradictedLast(found)
}

function gotNewId({ history }: KeyInfo, step: string | undefined): boolean {
  const latest = history.findLast((entry) => entry.type === 'verdict' && entry.step === step)
  return latest !== undefined && 'newId' in latest
}

/** Whether the key stores no other result than the verdict gives. */
async function hasResult(keys: Keys, found: KeyInfo, verdict: KeyVerdict): Promise<boolean> {
  const stored = verdict.outcome === 'executed' ? await keys.result(found) : undefined
  if (!stored) return true
  if ('json' in verdict) return Buffer.from(verdict.json).equals(stored.body)
  if (!('response' in verdict)) return false
  const { status, body } = toResponse(verdict.response)
  // A value of `once` has no status.
  return Buffer.compare(body, stored.body) === 0 && (status === stored.status || !(await keys.status(found)))
}

function isContradictedLast({ history }: KeyInfo): boolean {
  return history.findLast(({ type }) => type === 'verdict' || type === 'contradiction')?.type === 'contradiction'
}

/** Why "not executed" may speak of an earlier doubt than the one that the key has now. */
function whyStale(found: KeyInfo, { step, attemptId, givenAt, until }: Ruling): string | undefined {
  if (found.unknownSince === undefined || found.stepInDoubt !== step) return undefined
  const freeings = found.history.filter((entry) => entry.step === step && isFreeing(entry))
  // A verdict that names its attempt is refused if that is not the one in doubt.
  const wasFreed =
    attemptId === undefined ? freeings.length > 0 : freeings.some((entry) => entry.attemptId === attemptId)
  if (wasFreed) {
    return 'This key was freed before, and has become unknown again. Ask the provider anew, then settle it alone or from a new worksheet.'
  }
  // A filter goes by the first claim, which a key keeps when it is released or runs again.
  if (until !== undefined && found.attempt && found.attempt.startedAt >= until) {
    return `This key ran again at ${iso(found.attempt.startedAt)}, after the period that you gave. Ask the provider about that time too.`
  }
  // A repeat, or a duplicate in observe mode, adds a doubt to a key that was unknown already.
  const doubtedAt = found.history.findLast(({ type }) => type === 'unknown')?.at ?? found.unknownSince
  if (attemptId !== undefined || givenAt === undefined || doubtedAt <= givenAt) return undefined
  return `This key became unknown at ${iso(doubtedAt)}, after the file was saved. Ask the provider anew, then save the file again.`
}

function isFreeing(entry: HistoryEntry): boolean {
  return entry.type === 'freed' || ('outcome' in entry && entry.outcome === 'not-executed')
}

/** Whatever a person would care about adds a line to the history, or changes the state or the attempt. */
function storyOf(key: KeyInfo | undefined): string {
  if (!key) return ''
  const { state, operationId, attempt, stepInDoubt, history } = key
  return [state, operationId, attempt?.id, stepInDoubt, history.length, history.at(-1)?.at].join(' ')
}

export function resultOf(change: KeyChange, spelling: Spelling, verdict?: KeyVerdict): Result {
  if (change.done) return { result: 'done' }
  const latest = 'key' in change ? latestEntry(change.key) : undefined
  return { ...refused(change.refusal, refusalText(change, spelling, verdict)), latest }
}

function refused(code: string, text: string, key?: KeyInfo): Result {
  const message = [text, key && latestAct(key)].filter(Boolean).join(' ')
  return { result: 'refused', code, message, latest: key && latestEntry(key) }
}
