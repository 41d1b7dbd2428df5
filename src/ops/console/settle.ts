/**
 * A person's verdict, from the command line or the admin API: whether what was typed is sound, whether it fits its
 * key, and what follows it.
 */

import type { KeyInfo } from '../../engine/key-info.js'
import type { KeyId } from '../../engine/storage/store.js'
import { isJson, textOf } from '../../fingerprint/json-text.js'
import { FORM, isJsonType, mediaTypeOf } from '../../fingerprint/request.js'
import { outcomeOfStatus, profiles } from '../../http/profiles.js'
import type { ResponseHeaders, ResponseInput } from '../../http/response.js'
import type { HistoryEntry, KnownOutcome } from '../../model/record.js'
import type { KeyChange, Keys, KeyVerdict } from '../keys/keys.js'
import { asksForNewId, type ResolveOptions } from '../keys/verdict.js'
import { charsetOf } from './body-text.js'
import { contradictionText, unhandledIn } from './contradictions.js'
import { iso, verdictOn } from './present.js'

/** How one tool spells the parts of a verdict, so that its errors can say what to write. */
export interface Spelling {
  step(name: string): string
  readonly value: string
  readonly response: string
  readonly force: string
  readonly noUndo: string
}

/**
 * Unlike `keys.resolve`, it takes a verdict on a step only if the step is named. A person who does not name it may have
 * asked the provider about the operation's id, which the provider has never seen, and "not found" would then pay twice.
 */
export async function settleKey(
  keys: Keys,
  id: KeyId,
  verdict: KeyVerdict,
  options: ResolveOptions,
  spelling: Spelling,
): Promise<KeyChange> {
  const key = await keys.get(id)
  if (!key) return { done: false, refusal: 'not-found' }
  return settleSeen(keys, key, verdict, options, spelling)
}

/** The same, for a key that has just been read. */
export async function settleSeen(
  keys: Keys,
  key: KeyInfo,
  verdict: KeyVerdict,
  options: ResolveOptions,
  spelling: Spelling,
): Promise<KeyChange> {
  const subject = verdictOn(key)
  if (!subject || (subject === 'result' && verdict.outcome !== 'executed')) {
    return { done: false, refusal: 'not-unknown', key }
  }
  if (options.step !== key.stepInDoubt) return { done: false, refusal: 'another-step', key }
  if ('json' in verdict && subject !== 'step' && key.attempt?.kind === 'http') {
    throw new TypeError(`This key belongs to a route, so its retries need a response: give ${spelling.response}`)
  }
  return keys.resolve(key, verdict, { ...options, attemptId: options.attemptId ?? key.attempt?.id })
}

/** `verdict` is the one that was refused, if that was the change. */
export function refusalText(
  change: Extract<KeyChange, { done: false }>,
  spelling: Spelling,
  verdict?: KeyVerdict,
): string {
  if (change.refusal === 'not-found') return 'There is no such key for this tenant. It may have expired.'
  const { key } = change
  const meanwhile =
    verdict && asksForNewId(verdict)
      ? 'Until then it gets no new id, under which the provider could not tell the next request from that one.'
      : `Only if it can no longer act on the request, ${spelling.force}. Otherwise it may be paid twice.`
  const text = {
    running: 'This key is still running. Wait for its outcome.',
    changed: 'This key has changed since you looked. Look at it again.',
    'not-unknown': whyNoVerdict(key, spelling),
    'another-attempt': 'This key has had another attempt since you looked. Look into that one first.',
    'another-step': whichStep(key, spelling),
    'too-early': `The request may still be under way until ${iso(key.attempt?.graceEndsAt ?? 0)}, when the grace period ends, so "not found" proves nothing yet. Ask the provider again after that time. ${meanwhile}`,
    contradicted:
      key.state === 'completed'
        ? 'A late result contradicted a verdict on this key, so money may have moved, and it cannot be freed.'
        : `An earlier attempt on this key has reported that it was executed. Settle it as executed, or ${spelling.force}.`,
    'had-effect': `The step "${key.stepInDoubt}" had its effect, and only its value is missing. Settle it as executed, with ${spelling.value}.`,
    'no-step': 'No step of this key is in doubt, so none can get a new id.',
    'called-off': `This key has a cancel, so it cannot complete. Settle it as not executed to try its undos again. If you have put it right by hand, close it with ${spelling.noUndo}.`,
    'not-cancellable': `${change.advice}.`,
    'not-contradicted': 'This key has no contradiction that is still to be handled.',
    'not-freeable': whyNotFreed(key),
    'not-forgotten': `The store has not forgotten this key: it is ${key.markedTaken ? 'marked as taken' : key.state}.`,
  }[change.refusal]
  const isOvertaken = !['running', 'too-early', 'contradicted', 'had-effect'].includes(change.refusal)
  return [text, isOvertaken && latestAct(key)].filter(Boolean).join(' ')
}

type Act = Extract<HistoryEntry, { by: string } | { outcome: string }>

/** Who last changed the key, other than by running its work. */
export function latestEntry({ history }: KeyInfo): Act | undefined {
  return history.findLast(
    (past): past is Act => 'by' in past || past.type === 'late-result' || past.type === 'contradiction',
  )
}

export function latestAct(key: KeyInfo): string | undefined {
  const entry = latestEntry(key)
  if (!entry) return undefined
  if (entry.type === 'contradiction' && (entry.problem || entry.statement)) return contradictionText(entry)
  const subject = entry.step === undefined ? 'it' : `the step "${entry.step}"`
  const outcome = 'outcome' in entry ? entry.outcome.replace('-', ' ') : ''
  if (!('by' in entry)) return `A late result at ${iso(entry.at)} said that ${subject} was ${outcome}.`
  const act = {
    verdict: `settled ${subject} as ${outcome}`,
    cancel: 'cancelled it',
    erased: 'erased it',
    freed: 'freed it',
    handled: 'marked its contradiction as handled',
    'marked-taken': 'marked it as taken',
  }[entry.type]
  return `At ${iso(entry.at)}, ${entry.by} ${act}, with the reason "${entry.reason}".`
}

function whyNotFreed({ state, stored, hadEffect }: KeyInfo): string {
  if (state === 'released') return 'This key is free already.'
  if (state !== 'completed') return `This key is ${state}, and only a completed key can be force freed.`
  if (stored === 'nothing') return 'This key stores no response, so nothing shows that a 4xx completed it.'
  const found = hadEffect
    ? 'A verdict, a step or the work itself said that this one was executed'
    : 'This one has another result'
  return `Only a key that a stray 4xx completed can be force freed. ${found}.`
}

/** `key` is the key as the verdict has left it. */
export function whatFollows(key: KeyInfo, outcome: KnownOutcome, step: string | undefined): string {
  const settled = `Settled ${step === undefined ? '' : `the step "${step}" `}as ${outcome.replace('-', ' ')}.`
  if (key.state === 'completed') return `${settled} Retries get the stored result.`
  if (key.state === 'cancelled') return `${settled} Nothing is left to undo, and the key is cancelled.`
  const isRenewed = 'newId' in (key.history.findLast(({ type }) => type === 'verdict') ?? {})
  if (key.state === 'released') return `${settled} The next retry runs the work${isRenewed ? ', with a new id' : ''}.`
  const state = key.state === 'running' ? 'A run is under way, and goes on from there.' : pausedText(key)
  if (step === undefined) return `${settled} ${state} Finished steps do not run again.`
  return `${settled} ${state} ${fateOfStep(key, step, outcome, isRenewed)}`
}

function fateOfStep({ steps, cancel }: KeyInfo, step: string, outcome: KnownOutcome, isRenewed: boolean): string {
  const kind = steps.find(({ name }) => name === step)?.kind
  if (cancel && kind !== 'undo')
    return 'The key has a cancel, so what had its effect is undone, and no step runs again.'
  if (outcome === 'executed') return kind === 'undo' ? 'The undoing goes on.' : 'The code gets this value.'
  if (kind === 'signal') return 'It waits for its signal again.'
  return `The step runs again, with ${isRenewed ? 'a new' : 'the same'} id.`
}

/** `key` is the key as a cancel has left it. */
export function whatFollowsCancel({ state, cancel, steps, stepInDoubt, definition, history }: KeyInfo): string {
  if (state === 'cancelled') {
    const wasUndone = cancel?.undoes || steps.some(({ kind, state }) => kind === 'undo' && state === 'done')
    const ended = `The key is cancelled, and nothing runs under it again.${wasUndone ? '' : ' Nothing was undone.'}`
    // The cancel may have overtaken a signal, and a command has no log in which to say so.
    return [ended, ...unhandledIn(history).map(contradictionText)].join(' ')
  }
  const undoing = `a process that defines "${definition?.name}", version ${definition?.version}, undoes the finished steps`
  if (stepInDoubt === undefined) return `The cancel is stored. No further step starts, and ${undoing}.`
  return `The cancel is stored. Once the step "${stepInDoubt}" is settled, ${undoing}.`
}

function pausedText({ attempt }: KeyInfo): string {
  return attempt?.isDefined
    ? 'The key is paused, and a process that defines its operation resumes it in the background.'
    : 'The key is paused until its caller retries.'
}

function whyNoVerdict(key: KeyInfo, spelling: Spelling): string {
  if (key.state === 'paused') return `Nothing is in doubt, so there is nothing to settle. ${pausedText(key)}`
  if (verdictOn(key) !== 'result') return `This key is ${key.state}, and only an unknown key can be settled.`
  const result = key.attempt?.kind === 'once' ? spelling.value : spelling.response
  return `This key was executed, and only its result is missing. Settle it as executed, with ${result}.`
}

function whichStep({ steps, stepInDoubt }: KeyInfo, spelling: Spelling): string {
  const step = steps.find(({ name }) => name === stepInDoubt)
  if (!step) return 'No step of this key is in doubt. To settle the key as a whole, name no step.'
  if (step.kind === 'signal') {
    return `Only the wait "${step.name}" is in doubt. Ask the provider whether it sent that signal, then give ${spelling.step(step.name)}, with ${spelling.value} if it did.`
  }
  return `Only the step "${step.name}" is in doubt. Ask the provider about its id, ${step.id}, then give ${spelling.step(step.name)}, with ${spelling.value} if it was executed.`
}

/** For an "executed" verdict whose status a guard itself takes for a failure. Undefined for any other. */
export function failureWarning(verdict: KeyVerdict): string | undefined {
  if (!('response' in verdict)) return undefined
  const { status } = verdict.response
  if (outcomeOfStatus(profiles.ietf, status) === 'executed') return undefined
  return `Status ${status} tells the caller that its request failed, so it may pay again under a new key.`
}

const WITHOUT_BODY = [204, 205, 304]

/** A response that a person typed or saved. It will be replayed for good, so a doubtful one is refused. */
export function typedResponse(status: number, headers: ResponseHeaders, body: Uint8Array): ResponseInput {
  const header = (name: string): string | undefined =>
    Object.entries(headers)
      .find(([given]) => given.toLowerCase() === name)?.[1]
      .toString()
      .trim()
  const text = textOf(body)

  if (text?.trim() === '') {
    if (WITHOUT_BODY.includes(status) || header('content-length') === '0') return { status, headers }
    throw new RangeError('The body is blank: write what the caller should have got, or give status 204 for no body')
  }
  if (WITHOUT_BODY.includes(status)) {
    throw new RangeError(`A response with status ${status} has no body: leave the body empty, or give another status`)
  }

  const isUtf8 = text !== undefined && !text.includes('\0')
  if ((header('content-encoding') ?? 'identity') !== 'identity') {
    if (isUtf8) throw new RangeError('The body is not compressed: leave out the Content-Encoding header')
    return { status, headers, body }
  }

  const contentType = header('content-type')
  if (contentType !== undefined && !promisesUtf8(contentType)) return { status, headers, body }
  if (!isUtf8) {
    throw new RangeError(`The body is not UTF-8: save it as UTF-8${contentType ? '' : ', or give its Content-Type'}`)
  }

  if (contentType !== undefined) {
    if (isJsonType(mediaTypeOf(contentType)) && !isJson(text)) {
      throw new RangeError('The Content-Type says JSON, but the body is not valid JSON: correct it')
    }
    return { status, headers, body: text }
  }
  if (/^\s*[{[]/.test(text) && !isJson(text)) {
    throw new RangeError('The body starts like JSON but is not valid JSON: correct it, or give its Content-Type')
  }
  const type = isJson(text) ? 'application/json' : 'text/plain'
  return { status, headers: { ...headers, 'content-type': `${type}; charset=utf-8` }, body: text }
}

/** Callers read JSON as UTF-8 whatever its charset says. Other text is UTF-8 unless it names another. */
function promisesUtf8(contentType: string): boolean {
  const type = mediaTypeOf(contentType)
  if (isJsonType(type)) return true
  return /^utf-?8$/i.test(charsetOf(contentType)) && (type.startsWith('text/') || type === FORM)
}

/** The JSON text of a value that a person typed or saved. The code will get it for good, so a doubtful one is refused. */
export function typedValue(bytes: Uint8Array): string {
  const text = textOf(bytes)
  if (text === undefined || text.includes('\0')) throw new RangeError('The value is not UTF-8: save it as UTF-8')
  if (text.trim() === '') {
    throw new RangeError('The value is blank: write what the code would have returned as JSON, or null for nothing')
  }
  return text.trim()
}
