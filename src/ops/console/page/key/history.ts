/** A key's history, in words. */
import type { KeyJson } from '../../present.js'
import { causeOf, errorOf, timeOf } from '../kit/words.js'

type Entry = KeyJson['history'][number]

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

function reasonOf({ cause, error }: { cause: string; error?: KeyJson['error'] | undefined }): string {
  return error ? `${causeOf(cause, error)}: ${errorOf(error)}` : causeOf(cause)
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
    case 'ran-again':
      return ['Ran again', 'A duplicate, which observe mode let through.']
    case 'late-result':
      return [`Late result${step ? ` of ${step}` : ''}: ${entry.outcome.replace('-', ' ')}`]
    case 'contradiction':
      if (entry.statement) {
        const paid = entry.statement.result === 'paid-twice' ? 'paid more than once' : 'paid'
        return [`Contradiction: a statement shows ${step ?? 'it'} as ${paid}`]
      }
      if (entry.problem) return [`Contradiction: the signal “${entry.step}” reached no wait`]
      return [`Contradiction: ${step ?? 'the attempt'} reported ${entry.outcome.replace('-', ' ')}`]
    case 'verdict': {
      const settled = `Settled ${step ? `${step} ` : ''}as ${entry.outcome.replace('-', ' ')} by ${entry.by}`
      return [`${settled}${entry.forced ? ', forced' : ''}${entry.newId ? ', with a new id' : ''}`, entry.reason]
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
