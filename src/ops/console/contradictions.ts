/** A key's contradictions, in plain words. */

import type { HistoryEntry, SignalProblem } from '../../model/record.js'

export type Contradiction = Extract<HistoryEntry, { type: 'contradiction' }>

const SIGNAL_PROBLEMS: Readonly<Record<SignalProblem, string>> = {
  late: 'came too late: its wait had timed out, or its run had ended',
  conflicting: 'came again with another value, and only the first counted',
  overtaken: 'was overtaken by a cancel, so no wait took it',
  'never-awaited': 'came, but the operation ended without waiting for it',
  'no-operation': 'came, but no operation began under this key within a day',
}

/** Those since a person last marked the key as handled. */
export function unhandledIn(history: readonly HistoryEntry[]): Contradiction[] {
  const since = history.findLastIndex(({ type }) => type === 'handled')
  return history.slice(since + 1).filter((entry) => entry.type === 'contradiction')
}

export function contradictionText({ step, problem, outcome, statement }: Contradiction): string {
  if (problem) return `The signal "${step}" ${SIGNAL_PROBLEMS[problem]}.`
  const subject = step === undefined ? 'the work' : `the step "${step}"`
  if (statement) {
    const paid = statement.result === 'paid-twice' ? 'more than once' : 'against what this key had recorded'
    return `A statement says that ${subject} was paid, ${paid}. ${statement.by} marked that, with the reason "${statement.reason}".`
  }
  const said = outcome === 'unknown' ? 'may have been executed' : `was ${outcome.replace('-', ' ')}`
  return `Later word said that ${subject} ${said}, against what this key had recorded.`
}
