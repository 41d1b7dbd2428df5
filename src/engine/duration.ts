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
