/** Checks what users give as options, and puts it in the engine's form. */
import type { Labels } from '../model/record.js'

/** JavaScript has no compiler to catch a misspelt option, and one that is ignored can leave responses unencrypted. */
export function checkOptionNames(owner: string, options: object, known: readonly string[]): void {
  if (typeof options === 'string')
    throw new TypeError(`The options of ${owner} are text: write them as an object, with their names`)
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || known.includes(name)) continue
    const stem = name.toLowerCase().slice(0, 5)
    const similar = known.filter((other) => other.toLowerCase().startsWith(stem))
    const advice =
      similar.length > 0
        ? `Did you mean ${similar.join(' or ')}?`
        : `The options are ${known.filter((other) => other !== 'runtime').join(', ')}.`
    throw new TypeError(`${name} is not an option of ${owner}. ${advice}`)
  }
}

export function checkFunction(name: string, value: unknown): void {
  if (value !== undefined && typeof value !== 'function') throw new TypeError(`${name} is not a function`)
}

export function toFlag(name: string, value: unknown): boolean {
  if (value === undefined || typeof value === 'boolean') return value === true
  throw new TypeError(`${name} is ${JSON.stringify(value)}: write true or false`)
}

/** A name that the user chooses, and that is stored and shown: a service's, a step's or a defined operation's. */
export function checkName(what: string, name: unknown): string {
  if (typeof name === 'string' && /^\P{Cc}{1,200}$/u.test(name) && name.isWellFormed()) return name
  throw new TypeError(`${what} must be text of 1 to 200 characters, on one line`)
}

/** Milliseconds, or a number and its unit: `'250ms'`, `'30s'`, `'2m'`, `'24h'`, `'90d'`. */
export type Duration = number | string

const UNITS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 }
const CENTURY = 36_500 * 86_400_000

export function toMilliseconds(setting: string, duration: Duration, least = 1): number {
  const [, amount, unit = ''] = /^(\d+(?:\.\d+)?) ?(ms|s|m|h|d)$/.exec(String(duration).trim()) ?? []
  const ms = Math.round(typeof duration === 'number' ? duration : Number(amount) * (UNITS[unit] ?? Number.NaN))
  if (ms >= least && ms <= CENTURY) return ms
  throw new RangeError(
    `${setting} is ${JSON.stringify(duration)}: write a duration from ${least}ms to 36500d, such as 500ms, 30s, 2m, 24h or 90d`,
  )
}

export function toLimit(setting: string, value: number, most = Number.MAX_SAFE_INTEGER): number {
  if (Number.isInteger(value) && value >= 0 && value <= most) return value
  throw new RangeError(`${setting} is ${JSON.stringify(value)}: write a whole number from 0 to ${most}`)
}

/** Values that are missing, or are not text, numbers or booleans, are left out. */
export type LabelsInput = Readonly<Record<string, unknown>>

const MOST_LABELS = 32
const LONGEST_LABEL = 256

/** Labels often come from the request, so a strange one is cut or dropped rather than failing the payment. */
export function toLabels(input: LabelsInput | undefined): Labels {
  if (!input) return {}
  const entries = Object.entries(input)
    .filter(([, value]) => ['string', 'number', 'bigint', 'boolean'].includes(typeof value))
    .slice(0, MOST_LABELS)
  return Object.fromEntries(entries.map(([name, value]) => [shorten(name), shorten(String(value))]))
}

function shorten(text: string): string {
  return text.length > LONGEST_LABEL ? `${text.slice(0, LONGEST_LABEL - 1).toWellFormed()}…` : text
}
