/** Starts a request on a route, and decides what happens when two of `idempotent()`'s wrappers lie on its way. */

import { isDeepStrictEqual } from 'node:util'
import type { LabelsInput } from '../../engine/options.js'
import { jsonIn } from '../../fingerprint/fields.js'
import { type Guard, OPERATION } from '../../http/guard.js'
import { spellerFor } from '../../http/path-key.js'
import type { OwnPolicy, Unique } from '../../http/policy.js'
import {
  type AskUnique,
  type Caller,
  REQUEST_KEY,
  type Tenant,
  type TenantName,
  tenantNameOf,
  tenantResolver,
} from '../../http/request.js'
import type { StoredResponse } from '../../http/response.js'
import type { GuardedRequest } from '../../http/route.js'
import { Pass, Run } from '../../http/run/run.js'

export interface RouteOptions<Request> extends OwnPolicy {
  readonly tenant: Tenant<Request>
  /** Saved with the claim, so that a person can tell which payment a key was. `json` is the body's object, or empty. */
  readonly labels?:
    | ((request: Request, json: Record<string, unknown>) => LabelsInput | undefined | Promise<LabelsInput | undefined>)
    | undefined
  /**
   * What may be paid once, whatever key it comes with. It holds within one tenant and one route.
   *
   * @example
   * unique: (request, json) => json.orderId
   */
  readonly unique?: Unique<Request> | undefined
  /** Names the route in metrics and to operators. Default: the method and the framework's path pattern. */
  readonly route?: string | undefined
}

/**
 * Starts one request, and gives a run, a pass, or the answer to send. `request` is the object that the handler will
 * pass to `guard.operationOf`. `pattern` is the framework's own for the route's path.
 */
export type Begin<Request> = (
  request: Request,
  translated: GuardedRequest,
  pattern?: string,
) => Promise<Run | Pass | StoredResponse>

/** What a wrapper leaves on a request that it lets run. */
interface Begun<Request> {
  [OPERATION]?: Run['operation']
  [CLAIM]?: Claim<Request>
}

/** Checks a route's options once. An adapter takes its own options out first, since unknown ones are refused. */
export function prepare<Request>(guard: Guard, options: RouteOptions<Request>): Begin<Request> {
  if (typeof guard?.route !== 'function') throw new TypeError('idempotent() takes a guard first: see createGuard')
  const tenantOf = tenantResolver(options?.tenant)
  const { tenant: _tenant, labels, route: name, ...policy } = options
  const route = guard.route(policy)
  const { unique } = options
  const isGuarding = route.modes.usual === 'enforce' || route.modes.usual === 'optional'
  const wrapping: Wrapping<Request> = { guard, policy, tenantOf }

  /** Outside `enforce`, a request may run although its tenant cannot be told. */
  async function leniently(request: Request): Promise<Caller> {
    try {
      return { tenant: route.modes.usual === 'exempt' ? undefined : tenantNameOf(await tenantOf(request)) }
    } catch (error) {
      const refuse = (): never => {
        throw error
      }
      return { tenant: undefined, unnamed: { hasFailed: true, refuse } }
    }
  }

  return async (request, translated, pattern = '*') => {
    const marked = request as Begun<Request>
    const outer = marked[CLAIM]
    if (outer) {
      await checkAlike(outer, wrapping, request)
      return new Pass(outer.run.operation)
    }
    if (policy.keyFromPath)
      translated.speller = spellerFor(translated.method, pattern === '*' ? patternIn(name) : pattern)
    if (unique !== undefined && name === undefined && pattern === '*' && isGuarding) {
      checkOnlyUnnamed(guard, translated.method, wrapping)
    }
    if (typeof unique === 'function') {
      const askUnique: AskUnique = (json) => unique(request, json)
      translated.askUnique = askUnique
    }
    const begun = await route.begin(
      translated,
      route.modes.usual === 'enforce' ? { tenant: await tenantOf(request) } : await leniently(request),
      name ?? `${translated.method} ${pattern}`,
      labels && (async (body, pace) => labels(request, await pace(jsonIn(body, guard.limits.jsonDepth)))),
    )
    if (translated.keyed) (request as { [REQUEST_KEY]?: unknown })[REQUEST_KEY] = translated.keyed
    if (begun instanceof Run || begun instanceof Pass) marked[OPERATION] = begun.operation
    if (begun instanceof Run) marked[CLAIM] = { by: wrapping, run: begun }
    return begun
  }
}

/** Whether a route's keys depend on its pattern, which must then be its own and whole, with the paths of its mounts. */
export function needsWholePattern({ keyFromPath, unique }: OwnPolicy): boolean {
  return keyFromPath === true || unique !== undefined
}

/** By guard and method, the wrapper with `unique` whose route has neither a pattern nor a name. */
const unnamed = new WeakMap<Guard, Map<string, object>>()

/** Two such routes would be taken for one, so that a refund was the duplicate of its payment. */
function checkOnlyUnnamed(guard: Guard, method: string, wrapping: object): void {
  const byMethod = unnamed.get(guard) ?? new Map<string, object>()
  unnamed.set(guard, byMethod)
  if (!byMethod.has(method)) byMethod.set(method, wrapping)
  if (byMethod.get(method) === wrapping) return
  throw new Error(
    "unavez cannot tell this route from another that has unique, because neither has a pattern. Name each, as in route: 'POST /refunds'",
  )
}

/** Where the framework has no patterns, a route's name may be one. */
function patternIn(name = ''): string {
  return /^(?:[A-Z]+ )?(\/.*[:*{<[].*)$/.exec(name)?.[1] ?? '*'
}

/** A router or an app renders its own errors, so a throw after the payment could pass for a clear rejection. */
export function checkHandlers(handlers: readonly unknown[]): void {
  if (handlers.length === 0 || handlers.some((handler) => typeof handler !== 'function'))
    throw new TypeError('idempotent() takes the handler to guard, after its options')
  if (handlers.some((handler) => 'handle' in (handler as object)))
    throw new TypeError('idempotent() cannot see the errors inside a router or an app: wrap each handler')
}

/** These change nothing, so they need no key. */
export function isSafeMethod(method: string | undefined): boolean {
  return method === 'GET' || method === 'HEAD' || method === 'OPTIONS'
}

export function unseenBody(advice: string): Error {
  return new Error(`unavez cannot compare this request, because its body was consumed first: ${advice}`)
}

/** As `guard.operationOf`, for code that has no guard at hand. Undefined if no wrapper has let the request run. */
export function operationOf(request: object): Run['operation'] | undefined {
  return (request as { [OPERATION]?: Run['operation'] })[OPERATION]
}

/** An enumerable member, for the reason that `beforeReplay` has one. */
const WRAPPER = 'unavez.idempotent'

/** Marks what `idempotent()` gives. An outer wrapper that sees the mark leaves the request to it, so its options win. */
export function asWrapper<Wrapper extends object>(wrapper: Wrapper): Wrapper {
  return Object.assign(wrapper, { [WRAPPER]: true })
}

export function isWrapper(value: unknown): boolean {
  return Object.hasOwn(Object(value), WRAPPER)
}

/** The settings of one wrapper. */
interface Wrapping<Request> {
  readonly guard: Guard
  readonly policy: OwnPolicy
  tenantOf(request: Request): TenantName | Promise<TenantName>
}

/** Where a wrapper leaves its claim, on the request. */
export const CLAIM: unique symbol = Symbol('unavez.claim')

export interface Claim<Request> {
  readonly by: Wrapping<Request>
  readonly run: Run
}

/**
 * An outer wrapper could not see the inner one, and has claimed the key. Code between them may have had its effect, so
 * the claim cannot be made again. The inner one may stand aside only if it would have made the same claim.
 */
async function checkAlike<Request>(
  { by: outer, run }: Claim<Request>,
  inner: Wrapping<Request>,
  request: Request,
): Promise<void> {
  if (outer === inner || run.hasEnded) {
    throw new Error('unavez has run this request already, and will not run it twice: retry with a new request')
  }
  const names = Object.keys({ ...outer.policy, ...inner.policy }) as (keyof OwnPolicy)[]
  const differences: string[] = names.filter((name) => !isDeepStrictEqual(outer.policy[name], inner.policy[name]))
  if (outer.guard !== inner.guard) differences.push('guard')
  if (tenantNameOf(await outer.tenantOf(request)) !== tenantNameOf(await inner.tenantOf(request))) {
    differences.push('tenant')
  }
  if (differences.length === 0) return
  throw new Error(
    `unavez guards this request twice, with another ${differences.join(' and ')} each time. ` +
      'Give the route its own idempotent() with nothing wrapped around it, or skip it in the outer one.',
  )
}
