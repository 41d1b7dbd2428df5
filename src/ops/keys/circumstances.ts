/** The filters that pick out the keys of one outage: why they are held, where they were sent, and when. */
import { infoOf } from '../../engine/key-info.js'
import type { KeyRecord } from '../../model/record.js'

/** A Date, Unix milliseconds, or ISO 8601 text with its time zone. */
type Moment = Date | number | string

export interface Circumstances {
  /** Why the key is unknown or paused. Commas separate choices, and `*` stands for any text: `timeout,status-5*`. */
  readonly cause?: string | undefined
  /** The route's pattern, or the key's own method and path. The method may be left out, and `*` stands for any text. */
  readonly route?: string | undefined
  /** First claimed at this moment or later. */
  readonly since?: Moment | undefined
  /** First claimed before this moment. */
  readonly until?: Moment | undefined
}

const WITH_ZONE = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[+-]\d\d:?\d\d)$/

export function circumstancesMatcher({ cause, route, since, until }: Circumstances): (record: KeyRecord) => boolean {
  const earliest = since === undefined ? -Infinity : toTime('since', since)
  const end = until === undefined ? Infinity : toTime('until', until)
  if (end <= earliest) throw new RangeError('until is not later than since, so no key could match')
  const causes = cause?.split(',').map((choice) => choice.trim().toLowerCase())
  const wantedRoute = route?.trim().replace(/^(post|put|patch|delete)\s+/i, (_, method) => `${method.toUpperCase()} `)

  const hasCause = (record: KeyRecord, choices: readonly string[]): boolean => {
    const found = infoOf(record).cause
    return found !== undefined && choices.some((choice) => fits(choice, found))
  }
  return (record) =>
    record.claimedAt >= earliest &&
    record.claimedAt < end &&
    (causes === undefined || hasCause(record, causes)) &&
    (wantedRoute === undefined || routesOf(record).some((found) => fits(wantedRoute, found)))
}

/** A time with no zone is refused, because a guess would pick out the keys of other hours. */
export function toTime(name: string, moment: Moment): number {
  const time = typeof moment === 'string' ? parseTime(moment) : Number(moment)
  if (Number.isFinite(time)) return time
  throw new RangeError(
    `${name} is ${JSON.stringify(moment)}: write a time with its zone, as in 2026-03-01T14:05Z or 2026-03-01T09:05-05:00`,
  )
}

function parseTime(text: string): number {
  const [, day = '', clock, zone = ''] = WITH_ZONE.exec(text.trim().toUpperCase()) ?? []
  // Date.parse takes 30 February for a day in March.
  const isRealDay = new Date(day).toJSON()?.startsWith(day)
  return isRealDay ? Date.parse(`${day}T${clock}${zone.replace('UTC', 'Z')}`) : Number.NaN
}

function routesOf({ attempt, request }: KeyRecord): string[] {
  const routes = [attempt?.terms.route ?? '', request ?? ''].filter(Boolean)
  return [...routes, ...routes.map((route) => route.replace(/^[A-Z]+ /, ''))]
}

/** Whether the text is the pattern, with any text in place of each `*`. */
function fits(pattern: string, text: string): boolean {
  const [first = '', ...middle] = pattern.split('*')
  const last = middle.pop()
  if (last === undefined) return text === first
  if (!text.startsWith(first)) return false
  let at = first.length
  for (const part of middle) {
    const found = text.indexOf(part, at)
    if (found < 0) return false
    at = found + part.length
  }
  return text.length - last.length >= at && text.endsWith(last)
}
