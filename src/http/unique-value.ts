/** Finds, in a request, the value that its route's `unique` names. */
import { sha256 } from '../fingerprint/canonical.js'
import { fieldIn, jsonIn } from '../fingerprint/fields.js'
import type { Pace } from '../fingerprint/paced.js'
import type { Body } from '../fingerprint/request.js'
import { REFUSALS, type Refusal } from './answer/refusals.js'
import type { Exchange } from './exchange.js'
import { ACCIDENTS, type AskUnique } from './request.js'

/** `field` is for the refusal, if there is no value. */
interface Found {
  readonly value: unknown
  readonly field: string | undefined
}

/** The hash of the route and the value, which is all that is stored of it. */
export async function uniqueOf(exchange: Exchange, body: Body, pace: Pace): Promise<string | Refusal> {
  const { parts, request, route, header } = exchange
  const { unique } = parts.policy
  const found: Found =
    typeof unique === 'string'
      ? { value: await pace(fieldIn(body, header('content-type'), unique)), field: unique }
      : await ask(request.askUnique, await pace(jsonIn(body, parts.engine.limits.jsonDepth, exactly)))
  const value = textOf(found.value)
  if (value === undefined) return REFUSALS.uniqueRequired(found.field ?? fieldInSource(`${unique}`))
  // A parameter may be renamed, and the route is still the same.
  const scope = route
    .toLowerCase()
    .replace(/\/[:{<[][^/]*/g, '/:')
    .replace(/(?<=\w|:)\/$/, '')
  return sha256(JSON.stringify([scope, value])).slice(0, 32)
}

/** A parser has rounded a longer number, so two orders could look alike. */
function textOf(value: unknown): string | undefined {
  if (typeof value === 'bigint' || Number.isSafeInteger(value)) return `${value}`
  return typeof value === 'string' && value.trim() !== '' && !ACCIDENTS.has(value) ? value : undefined
}

/** A whole number that a double cannot hold is given as its digits. */
function exactly(token: string): unknown {
  return /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? token : JSON.parse(token)
}

/** `await` and `JSON.stringify` look for these in any object. */
const PROBED = ['then', 'toJSON']

/** The function does not say which field it wants, so its reading of the body is watched. */
async function ask(askUnique: AskUnique | undefined, json: Record<string, unknown>): Promise<Found> {
  let last: string | undefined
  let missing: string | undefined
  const watched = <Value>(parent: Value, path: string): Value => {
    const isData = Array.isArray(parent) || (parent && [Object.prototype, null].includes(Object.getPrototypeOf(parent)))
    // A proxy must give a frozen object's members as they are.
    if (!isData || Object.isFrozen(parent)) return parent
    return new Proxy(parent as Value & object, {
      get(target, name) {
        const value: unknown = Reflect.get(target, name)
        if (typeof name === 'symbol' || typeof value === 'function' || (PROBED.includes(name) && !value)) return value
        last = path + name
        if (value === undefined || value === null) missing = last
        return watched(value, `${last}.`)
      },
    })
  }
  try {
    const value = await askUnique?.(watched(json, ''))
    // A template has spelled out what was missing.
    const hasHole = missing !== undefined && typeof value === 'string' && /undefined|null/.test(value)
    return { value: hasHole ? undefined : value, field: missing ?? last }
  } catch (error) {
    // As from `json.order.id`, with no order.
    if (error instanceof TypeError && missing !== undefined && missing === last)
      return { value: undefined, field: missing }
    throw error
  }
}

/** For a function that reads the request itself, and is as plain as `(req) => req.body.orderId`. */
function fieldInSource(source: string): string | undefined {
  const [, member, quoted] = /=>\s*\w+(?:\??\.(\w+))+(?:[([]['"]([\w-]+)['"][)\]])?$/.exec(source) ?? []
  return quoted ?? member
}
