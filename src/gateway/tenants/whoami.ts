import { isJson, sourceAt, textOf } from '../../fingerprint/json-text.js'
import type { StoredResponse } from '../../http/response.js'
import { METHOD_OVERRIDES } from '../headers.js'
import type { Upstream } from '../upstream.js'
import { AUTH_TIMEOUT_MS, type Identify, readAnswer, refusedBy } from './identity.js'

/** These describe the caller's own request. Any other header may be, or go with, its credential. */
const OF_THE_REQUEST = /^(content-|if-|accept$|accept-encoding$|range$|prefer$|digest$|repr-digest$|cache-control$)/
/** Some frameworks route by these, and the caller must not choose which answer names it. */
const REROUTING = [...METHOD_OVERRIDES, 'x-original-url', 'x-rewrite-url']
/** These say that the path is wrong, and nothing of the caller. */
const NO_SUCH_ROUTE = [404, 405, 406, 410]

/**
 * Asks the upstream whose credential it is. Nothing is cached, so a revoked credential gets no replay.
 * Throws if the upstream neither names the tenant nor refuses.
 */
export function byWhoami(path: string, pointer: string, upstream: Upstream, keyHeaders: readonly string[]): Identify {
  const dropped = new Set([...REROUTING, ...keyHeaders])
  return async (visit) => {
    const kept = Object.entries(visit.headers).filter(([name]) => !OF_THE_REQUEST.test(name) && !dropped.has(name))
    const headers = {
      ...Object.fromEntries(kept),
      accept: 'application/json, */*;q=0.1',
      'accept-encoding': 'identity',
      'cache-control': 'no-cache, no-store',
    }
    const answer = await upstream.ask('GET', path, headers, AUTH_TIMEOUT_MS).then(readAnswer)

    const { status } = answer
    if (status < 300) return { tenant: tenantIn(answer, path, pointer) }
    // A caller that was handed the redirect would send its payment there.
    if (status < 400)
      throw new Error(`GET ${path} answered ${status}, and no redirect is followed: give the final path`)
    if (NO_SUCH_ROUTE.includes(status)) {
      throw new Error(`GET ${path} answered ${status}: give --tenant whoami: a path that the upstream serves as JSON`)
    }
    if (status >= 500) throw new Error(`GET ${path} answered ${status}`)
    return refusedBy(answer)
  }
}

/** The id is taken from the text, so that a long number is not rounded to another tenant's. */
function tenantIn({ body }: StoredResponse, path: string, pointer: string): string {
  const text = textOf(body) ?? ''
  if (!isJson(text)) throw new Error(`GET ${path} did not answer with JSON`)
  const source = sourceAt(text, pointer)
  if (source === undefined) {
    throw new Error(`the JSON of GET ${path} has nothing at ${pointer}: set --whoami-pointer to the caller's id`)
  }
  const tenant = source.startsWith('"') ? JSON.parse(source) : /^(-?\d+)(\.0+)?$/.exec(source)?.[1]
  if (tenant) return tenant
  throw new Error(
    `the JSON of GET ${path} has no id at ${pointer}: set --whoami-pointer to a string or a whole number that is never empty`,
  )
}
