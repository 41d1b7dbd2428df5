/** A key's history, in words. */
import type { KeyJson } from '../../present.js'
import { h } from '../kit/dom.js'
import { causeOf, errorOf, timeOf } from '../kit/words.js'

type Entry = KeyJson['history'][number]

export function timelineOf({ history, claimedAt }: KeyJson): HTMLElement {
  const items = history.map((entry) => itemOf(entry.type, entry.at, ...wordsFor(entry)))
  // A key that got a new operation id has a history from before its claim, and that claim has an entry of its own.
  const isFirst = history.every(({ at }) => at >= claimedAt) && history[0]?.type !== 'marked-taken'
  return h('ol', { className: 'timeline' }, isFirst && itemOf('', claimedAt, 'First request'), ...items)
}

/** Who did what to a key between two sights of it. Empty if its history has nothing new. */
export function changesSince(seen: KeyJson, now: KeyJson): string {
  const known = new Set(seen.history.map((entry) => JSON.stringify(entry)))
  const sentences = now.history
    .filter((entry) => !known.has(JSON.stringify(entry)))
    .slice(-3)
    .map((entry) => {
      const [title, detail] = wordsFor(entry)
      return `${title}, ${timeOf(entry.at)}${detail ? ` (${detail})` : ''}.`
    })
  return sentences.join(' ')
}

function itemOf(className: string, at: string, title: string, detail?: string): HTMLElement {
  return h('li', { className }, h('b', {}, title), detail && h('p', {}, detail), h('small', {}, timeOf(at)))
}

function reasonOf({ cause, error }: { cause: string; error?: KeyJson['error'] | undefined }): string {
  return error ? `${causeOf(cause)}: ${errorOf(error)}` : causeOf(cause)
}

export function wordsFor(entry: Entry): [title: string, detail?: string] {
  const step = entry.step === undefined ? undefined : `the step “${entry.step}”`
  switch (entry.type) {
    case 'unknown':
      return [`Held as unknown${step ? `, at ${step}` : ''}`, reasonOf(entry)]
    case 'paused':
      return ['Paused', reasonOf(entry)]
    case 'started-over':
      return ['Started over', 'The handler said that nothing remains of its steps.']
    case 'claimed-again':
      return ['Claimed again']
    case 'late-result':
      return [`Late result${step ? ` of ${step}` : ''}: ${entry.outcome.replace('-', ' ')}`]
    case 'contradiction':
      return [`Contradiction: ${step ?? 'the attempt'} reported ${entry.outcome.replace('-', ' ')}`]
    case 'verdict': {
      const settled = `Settled ${step ? `${step} ` : ''}as ${entry.outcome.replace('-', ' ')} by ${entry.by}`
      return [`${settled}${entry.forced ? ', forced' : ''}`, entry.reason]
    }
    case 'cancel':
      return [`Cancelled by ${entry.by}${entry.undoes ? '' : ', with no undo'}`, entry.reason]
    case 'freed':
      return [`Forced free by ${entry.by}, after a ${entry.status}`, entry.reason]
    case 'marked-taken':
      return [`Marked as taken by ${entry.by}`, entry.reason]
    case 'handled':
      return [`Contradiction handled by ${entry.by}`, entry.reason]
    case 'erased':
      return [`Erased by ${entry.by}`, entry.reason]
  }
}
