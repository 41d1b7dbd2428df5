/** What a key's state means for the money, and what happens next. */

import type { KeyPageJson } from '../../present.js'
import { type Child, h } from '../kit/dom.js'
import { timeOf, waitOf } from '../kit/words.js'

export function calloutsOf(key: KeyPageJson): Child[] {
  const meaning = [meaningOf(key), key.state === 'unknown' && whatFollows(key)].filter(Boolean).join(' ')
  const className = key.state === 'unknown' ? 'callout' : 'callout plain'
  return [contradictionsOf(key), duplicatesOf(key), h('p', { className, id: 'meaning' }, meaning)]
}

function meaningOf(key: KeyPageJson): string {
  const { state, cause, stepInDoubt, cancel } = key
  if (key.markedTaken) return 'A person has marked it as taken. Nothing runs with this key, and its retries get 409.'
  if (state === 'cancelled') return cancelledOf(key)
  if (state === 'completed') return completedOf(key)
  if (state === 'released') return releasedOf(key)
  if (cause === 'keeps-failing') return 'Nothing is in doubt, but it failed so often that the background has stopped.'
  if (cause === 'steps-changed') return 'The code does not match the steps below. Roll it back, and the key can resume.'
  if (cause === 'not-cancellable') return 'Its handler cancelled it after a step that has no undo. Nothing was undone.'
  if (state === 'unknown' && stepInDoubt === null) return 'Money may have moved.'
  if (state === 'unknown') {
    const next = cancel ? 'It is being cancelled, but no other undo starts' : 'No later step starts'
    return `The step “${stepInDoubt}” may have moved money. ${next} until that is settled.`
  }
  if (cancel) return 'It is being cancelled. No further step starts, and the background undoes the finished ones.'
  if (state === 'running') return 'An attempt is at work on this key now.'
  if (state === 'waiting') return waitingOf(key)
  if (cause === 'queued') return 'Nothing has failed. It starts in the background once its tenant has room.'
  const when = key.resumedBy === 'background' ? 'in the background' : 'when its caller retries'
  return `Nothing is in doubt. It goes on from its last finished step ${when}.`
}

function whatFollows({ outlook, observed, stepInDoubt, resumedBy, cause }: KeyPageJson): string {
  const { retry, repeatsUntil, isFollowedUp } = outlook
  const who = resumedBy === 'background' && isFollowedUp ? 'The background, or a retry,' : 'A retry'
  if (observed)
    return 'While its route is in observe mode, a retry runs the work again. Once it is guarded, retries are held.'
  if (retry === 'resumes') return 'A retry would still resume it.'
  if (retry === 'asks') return `${who} asks the step’s reconciler, which may settle it.`
  if (repeatsUntil) {
    const what = `runs ${stepInDoubt === null ? 'the work' : 'that step'} again with the same id, which the provider deduplicates`
    return `Until ${timeOf(repeatsUntil)}, ${who.toLowerCase()} ${what}. After that, nothing runs until it is settled.`
  }
  const until =
    stepInDoubt === null ? `until this key is ${cause === 'not-cancellable' ? 'closed' : 'settled'}` : 'meanwhile'
  const held = `Retries are held ${until}.`
  return isFollowedUp ? `${held} Its service’s reconciler is being asked.` : held
}

function waitingOf({ steps }: KeyPageJson): string {
  const wait = steps.at(-1)
  const doubt = wait?.counts?.unknown ? 'An item that is unknown must be settled first.' : 'Nothing is in doubt.'
  return `It waits ${waitOf(wait)}, and then goes on by itself. ${doubt}`
}

function completedOf({ response, hadEffect, history }: KeyPageJson): string {
  const status = response && 'status' in response ? response.status : 0
  const unless = history.some(({ type }) => type === 'ran-again') ? ', except in observe mode' : ''
  if (status < 400) return `The work is done, and never runs again with this key${unless}.`
  const effect = hadEffect ? 'The work had an effect all the same' : 'That does not show that anything was paid'
  return `It ended with an error, status ${status}, which its retries get. ${effect}.`
}

function releasedOf({ signals, sameOrder }: KeyPageJson): string {
  if (sameOrder.length > 0)
    return 'This key paid nothing, but its order may have been paid under another key. See the details.'
  if (signals.some(({ fate }) => fate === 'kept'))
    return 'A signal is kept here for an operation that has yet to begin.'
  return 'It counts as not executed. The next retry runs the work.'
}

function cancelledOf({ cancel, steps }: KeyPageJson): string {
  const undone = steps.some(({ kind, state }) => kind === 'undo' && state === 'done')
  const rest = undone ? 'Its undoing was cut short, so some steps may stand.' : 'Nothing was undone.'
  const effects = cancel?.undoes ? `Its steps ${undone ? 'were undone' : 'left nothing to undo'}.` : rest
  const reason = cancel ? ` (${cancel.reason.replace(/\.$/, '')})` : ''
  return `It was cancelled${reason}. ${effects} Nothing runs with this key again.`
}

function contradictionsOf({ history, contradictions, operationId }: KeyPageJson): Child {
  const entry = history.findLast((past) => past.type === 'contradiction')
  if (contradictions.length === 0 || !entry) return undefined
  const id =
    entry.step === undefined
      ? `the operation id ${entry.statement?.operationId ?? operationId}`
      : `the id of the step “${entry.step}”`
  const ask = `Ask the provider for every payment with ${id}.`
  const [warning, advice] = entry.problem
    ? ['Money may have arrived that nothing has booked.', 'Ask the provider what that signal was for.']
    : [entry.outcome === 'not-executed' ? 'This may never have been paid.' : 'This may have been paid twice.', ask]
  const texts = new Set(contradictions.map(({ text }) => text))
  return h('p', { className: 'callout bad' }, h('b', {}, warning), ` ${[...texts, advice].join(' ')}`)
}

function duplicatesOf({ history }: KeyPageJson): Child {
  const runs = 1 + history.filter(({ type }) => type === 'ran-again').length
  const text = ' Observe mode let its duplicates through. Each run is in the timeline: look for a payment at each time.'
  return runs > 1 && h('p', { className: 'callout bad' }, h('b', {}, `This request ran at least ${runs} times.`), text)
}
