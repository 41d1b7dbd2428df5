import type { LabelsInput } from '../core/key-info.js'
import { textOf } from '../fingerprint/json-text.js'
import type { Body } from '../fingerprint/request.js'
import { type Guard, OPERATION } from '../http/guard.js'
import type { GuardedRequest, Policy, Route } from '../http/route.js'
import { type Tenant, tenantResolver } from '../http/tenant.js'

export interface RouteOptions<Request> extends Policy {
  readonly tenant: Tenant<Request>
  /** Saved with the claim, so that a person can tell which payment a key was. `json` is the body's object, or empty. */
  readonly labels?:
    | ((request: Request, json: Record<string, unknown>) => LabelsInput | undefined | Promise<LabelsInput | undefined>)
    | undefined
  /** Names the route in metrics and to operators. Default: the method and the framework's path pattern. */
  readonly route?: string | undefined
}

/** `pattern` is the framework's own for the route's path. */
export type Begin<Request> = (
  request: Request,
  translated: GuardedRequest,
  pattern?: string,
) => ReturnType<Route['begin']>

/** Checks a route's options once, and returns what starts each of its requests. */
export function prepare<Request>(guard: Guard, options: RouteOptions<Request>): Begin<Request> {
  if (typeof guard?.route !== 'function') throw new TypeError('idempotent() takes a guard first: see createGuard')
  const tenantOf = tenantResolver(options?.tenant)
  const route = guard.route(options)
  const { labels } = options
  return async (request, translated, pattern = '*') => {
    if (OPERATION in (request as object)) throw new Error('unavez guards this request twice: wrap its route once')
    const name = options.route ?? `${translated.method} ${pattern}`
    return await route.begin(
      translated,
      { tenant: await tenantOf(request) },
      name,
      labels && ((body) => labels(request, jsonIn(body))),
    )
  }
}

/** These change nothing, so they need no key. */
export function isSafeMethod(method: string | undefined): boolean {
  return method === 'GET' || method === 'HEAD' || method === 'OPTIONS'
}

export function unseenBody(advice: string): Error {
  return new Error(`unavez cannot compare this request, because its body was consumed first: ${advice}`)
}

function jsonIn(body: Body): Record<string, unknown> {
  try {
    const value = body instanceof Uint8Array ? JSON.parse(textOf(body) ?? '') : body.parsed
    return typeof value === 'object' && value !== null ? value : {}
  } catch {
    return {}
  }
}
