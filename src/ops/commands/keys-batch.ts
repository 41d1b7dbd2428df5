/** Changes many keys: checks each, shows the plan, asks, and then changes those that are still as they were shown. */

import { type Action, carryOut, type Result } from '../console/actions.js'
import type { Keys } from '../keys/keys.js'
import { inParallel } from '../keys/parallel.js'
import { fileError, KEEP_AS_TEXT } from './keys-file.js'
import type { Flags } from './keys-flags.js'
import { confirm, counted, Progress, printable, printableJson, table } from './terminal.js'

export interface Entry {
  readonly action: Action
  /** What it does to the key: `settled as executed`. */
  readonly effect: string
  /** The file and the line that it comes from. */
  readonly place?: string
  readonly mayBeMangled?: boolean
}

interface Checked extends Entry, Result {}

const MOST_KEYS_SHOWN = 20

export async function runBatch(keys: Keys, entries: readonly Entry[], flags: Flags): Promise<void> {
  const planned = await carryOutAll(keys, entries, true)
  refuseUnsoundPlan(planned)
  const chosen = planned.filter(({ result }) => result === 'done')
  if (flags.dryRun || chosen.length === 0) return report(planned, flags, 'would be')

  // With --json, standard output is for the results alone.
  const show = flags.json ? console.error : console.log
  show(reportText(planned, 'will be', MOST_KEYS_SHOWN))
  await confirm(`Change ${counted(chosen.length)}? It cannot be undone.`, flags.yes)
  const changed = await carryOutAll(keys, chosen, false)
  const results = new Map(changed.map((entry) => [entry.action, entry]))
  const all = planned.map((entry) => results.get(entry.action) ?? entry)
  if (flags.json) return report(all, flags, 'were')
  console.log(`\n${[...problemLines(changed, Infinity), ...countLines(all, 'were')].map(printable).join('\n')}`)
  setExitCode(all)
}

/** After a failure of the store, it starts no more, so that an outage does not cost a timeout for each key. */
async function carryOutAll(
  keys: Keys,
  entries: readonly (Entry & Partial<Result>)[],
  dryRun: boolean,
): Promise<Checked[]> {
  const progress = new Progress()
  let count = 0
  let hasFailed = false
  const checked = await inParallel(entries, async ({ story, ...entry }): Promise<Checked> => {
    if (hasFailed) return { ...entry, result: 'failed', code: 'not-tried' }
    const result = await carryOut(keys, entry.action, { dryRun, story })
    hasFailed ||= result.result === 'failed'
    progress.show(`${dryRun ? 'Checked' : 'Done with'} ${(++count).toLocaleString('en')} of ${counted(entries.length)}`)
    return { ...entry, ...result }
  })
  progress.end()
  return checked
}

/** A row that cannot be right casts doubt on its whole file, unlike a key that a rule holds back. */
function refuseUnsoundPlan(planned: readonly Checked[]): void {
  const failure = planned.find(({ code }) => code === 'store-unavailable')
  if (failure) throw new Error(`${failure.message}\nNothing was changed.`)
  const problems = planned.flatMap((entry) => {
    if (entry.place && entry.code === 'invalid') return [problemLine(entry)]
    if (!entry.mayBeMangled || entry.code !== 'not-found') return []
    const message = `There is no such key, and a spreadsheet may have rewritten it as a number or a date. ${KEEP_AS_TEXT}, or remove the row.`
    return [problemLine({ ...entry, message })]
  })
  if (problems.length > 0) throw fileError(problems)
}

function report(entries: readonly Checked[], { json, dryRun }: Flags, tense: Tense): void {
  if (json) console.log(`[${entries.map((entry) => `\n${printableJson(resultJson(entry))}`).join(',')}\n]`)
  else console.log(`${reportText(entries, tense, dryRun ? Infinity : MOST_KEYS_SHOWN)}\nNothing was changed.`)
  setExitCode(entries)
}

function resultJson({ action: { tenant, key }, effect, result, code, message, place }: Checked): object {
  return { tenant, key, result, effect, code: code ?? null, message: message ?? null, place: place ?? null }
}

function setExitCode(entries: readonly Checked[]): void {
  if (entries.some(({ result }) => result === 'refused' || result === 'failed')) process.exitCode = 1
}

type Tense = 'would be' | 'will be' | 'were'

function reportText(entries: readonly Checked[], tense: Tense, most: number): string {
  const chosen = entries.filter(({ result }) => result === 'done')
  const rows = chosen.slice(0, most).map((entry) => [entry.action.tenant, entry.action.key, effectOf(entry)])
  const keys = rows.length > 0 ? [table([['TENANT', 'KEY', tense.toUpperCase()], ...rows])] : []
  const rest = [...moreLine(chosen.length, most), ...problemLines(entries, most), ...countLines(entries, tense)]
  return [...keys, ...rest.map(printable)].join('\n')
}

function problemLines(entries: readonly Checked[], most: number): string[] {
  const problems = entries.filter(({ message }) => message !== undefined)
  return [...problems.slice(0, most).map(problemLine), ...moreLine(problems.length, most)]
}

function problemLine({ place, action, message }: Checked): string {
  return `${place ? `${place}: ` : ''}key ${action.key}, tenant ${action.tenant}: ${message}`
}

function moreLine(count: number, most: number): string[] {
  return count > most ? [`…and ${(count - most).toLocaleString('en')} more. --dry-run lists them all.`] : []
}

function countLines(entries: readonly Checked[], tense: Tense): string[] {
  if (entries.length === 0) return ['No keys match.']
  const counts = new Map<string, number>()
  for (const entry of entries) {
    const fate = {
      done: `${tense === 'were' ? '' : `${tense} `}${effectOf(entry)}`,
      already: 'done already',
      refused: `refused (${entry.code})`,
      failed: 'left, because the store failed: run this again',
    }[entry.result]
    counts.set(fate, (counts.get(fate) ?? 0) + 1)
  }
  return [...counts].map(([fate, count]) => `${counted(count)} ${fate}.`)
}

function effectOf({ effect, forced }: Checked): string {
  return forced ? `${effect}, forced within the grace period` : effect
}
