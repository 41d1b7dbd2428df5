/** Changes many keys: checks each, shows the plan, asks, and then changes those that are still as they were shown. */

import { type Action, carryOut, type Result, type Ruling } from '../console/actions.js'
import { resultLine } from '../console/present.js'
import { failureWarning } from '../console/settle.js'
import type { Keys, KeyVerdict } from '../keys/keys.js'
import { inParallel } from '../keys/parallel.js'
import { asksForNewId } from '../keys/verdict.js'
import { fileError, KEEP_AS_TEXT } from './keys-file.js'
import { confirm, counted, Progress, printable, printableJson, table } from './terminal.js'

export interface Entry {
  readonly action: Action
  /** What it does to the key: `settled as executed`. */
  readonly effect: string
  /** The verdict, if that is the change. The plan shows what it would store. */
  readonly verdict?: KeyVerdict
  /** The file and the line that it comes from. */
  readonly place?: string
  readonly mayBeMangled?: boolean
}

export function verdictEntry(action: Action, { verdict, step }: Ruling): Entry {
  const status = 'response' in verdict ? ` with status ${verdict.response.status}` : ''
  const detail = step === undefined ? status : ` at the step "${step}"`
  const id = asksForNewId(verdict) ? ', with a new id' : ''
  return { action, verdict, effect: `settled as ${verdict.outcome.replace('-', ' ')}${detail}${id}` }
}

interface Checked extends Entry, Result {}

const MOST_KEYS_SHOWN = 20

interface BatchFlags {
  readonly json?: true | undefined
  readonly dryRun?: true | undefined
  readonly yes?: true | undefined
  /** Where its words go. Default: standard output. */
  readonly print?: (text: string) => void
}

export async function runBatch(keys: Keys, entries: readonly Entry[], flags: BatchFlags): Promise<void> {
  const { print = console.log } = flags
  const planned = await carryOutAll(keys, entries, true)
  refuseUnsoundPlan(planned)
  const chosen = planned.filter(({ result }) => result === 'done')
  if (flags.dryRun || chosen.length === 0) return report(planned, flags, 'would be')

  // With --json, standard output is for the results alone.
  const show = flags.json ? console.error : print
  show(await reportText(planned, 'will be', MOST_KEYS_SHOWN))
  await confirm(`Change ${counted(chosen.length)}? It cannot be undone.`, flags.yes)
  const changed = await carryOutAll(keys, chosen, false)
  const results = new Map(changed.map((entry) => [entry.action, entry]))
  const all = planned.map((entry) => results.get(entry.action) ?? entry)
  if (flags.json) return report(all, flags, 'were')
  print(`\n${[...problemLines(changed, Infinity), ...countLines(all, 'were')].map(printable).join('\n')}`)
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

async function report(entries: readonly Checked[], flags: BatchFlags, tense: Tense): Promise<void> {
  const { json, dryRun, print = console.log } = flags
  if (json) console.log(`[${entries.map((entry) => `\n${printableJson(resultJson(entry))}`).join(',')}\n]`)
  else print(`${await reportText(entries, tense, dryRun ? Infinity : MOST_KEYS_SHOWN)}\nNothing was changed.`)
  setExitCode(entries)
}

function resultJson({ action: { tenant, key }, effect, result, code, message, place }: Checked): object {
  return { tenant, key, result, effect, code: code ?? null, message: message ?? null, place: place ?? null }
}

function setExitCode(entries: readonly Checked[]): void {
  if (entries.some(({ result }) => result === 'refused' || result === 'failed')) process.exitCode = 1
}

type Tense = 'would be' | 'will be' | 'were'

async function reportText(entries: readonly Checked[], tense: Tense, most: number): Promise<string> {
  const chosen = entries.filter(({ result }) => result === 'done')
  const warnings = new Set(chosen.flatMap(({ verdict }) => (verdict && failureWarning(verdict)) ?? []))
  const rest = [...moreLine(chosen.length, most), ...problemLines(entries, most), ...countLines(entries, tense)]
  return [...(await planLines(chosen, tense, most)), ...[...rest, ...warnings].map(printable)].join('\n')
}

/** A result that all keys share is shown once. */
async function planLines(chosen: readonly Checked[], tense: Tense, most: number): Promise<string[]> {
  const shown = chosen.slice(0, most)
  if (shown.length === 0) return []
  const heading = ['TENANT', 'KEY', tense.toUpperCase()]
  const rows = shown.map((entry) => [entry.action.tenant, entry.action.key, effectOf(entry)])
  const shared = shown[0]?.verdict
  if (chosen.every(({ verdict }) => verdict === shared)) {
    const result = shared && (await resultLine(shared))
    return [table([heading, ...rows]), ...(result ? [printable(`The result of each: ${result}`)] : [])]
  }
  for (const [index, { verdict }] of shown.entries()) rows[index]?.push((verdict && (await resultLine(verdict))) ?? '')
  return [table([[...heading, 'RESULT'], ...rows])]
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
