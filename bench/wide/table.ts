import { type Sample, sample } from '../rounds.js'

/** Keeps so many callers going for `ms`, and throws on a wrong answer. */
export type Trial = (callers: number, ms: number) => Promise<Sample>

/** It prints its rows. */
export type Section = (roundMs: number) => Promise<void>

/** One call of `trial` is compared with `times` calls of `baseline`. */
export type Row = readonly [name: string, trial: Trial, against: string, baseline: Trial, times?: number]

const MANY = 16
const ROUNDS = 3

export const HEAD = `| What | Baseline | One caller, ms | Cost | ${MANY} callers, per second | Cost |\n|---|---|--:|--:|--:|--:|`
export const logger = { info() {}, warn() {}, error: console.error }

export const calling =
  (call: () => Promise<unknown>): Trial =>
  (callers, ms) =>
    sample(callers, { ms }, call)

const middle = (values: readonly number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1] ?? Number.NaN
const rounded = (value: number): string => value.toLocaleString('en', { maximumSignificantDigits: 2 })

interface Plan {
  /** Work that nobody does many times at once has only the first. */
  readonly crowds?: readonly [1] | readonly [1, number]
  readonly warmUpMs?: number
}

/** A warm-up, then rounds in alternating order. A cost is the time of a call, as a multiple of its baseline's. */
export async function compare(
  rows: readonly Row[],
  roundMs: number,
  { crowds = [1, MANY], warmUpMs = 2 * roundMs }: Plan = {},
): Promise<void> {
  const trials = [...new Set(rows.flatMap(([, trial, , baseline]) => [baseline, trial]))]
  if (warmUpMs > 0) for (const trial of trials) await trial(Math.max(...crowds), warmUpMs)
  const cells = rows.map(() => ['', ''])
  for (const [column, callers] of [...crowds.entries()].reverse()) {
    const rates = new Map(trials.map((trial) => [trial, [] as number[]]))
    for (let round = 0; round < ROUNDS; round++) {
      for (const trial of round % 2 ? trials.toReversed() : trials)
        rates.get(trial)?.push((await trial(callers, roundMs)).perSecond)
    }
    for (const [at, [, trial, , baseline, times = 1]] of rows.entries()) {
      const [ours, theirs] = [middle(rates.get(trial) ?? []), middle(rates.get(baseline) ?? [])]
      const cell = `${rounded(callers === 1 ? 1000 / ours : ours)} | ${rounded(theirs / times / ours)}×`
      cells[at]?.splice(column, 1, cell)
    }
  }
  for (const [at, [name, , against]] of rows.entries())
    console.log(`| ${name} | ${against} | ${cells[at]?.map((cell) => cell || '|').join(' | ')} |`)
}
