/** Which requests are guarded, by which rule and in which mode, however their paths are spelled. */

import type { IncomingMessage } from 'node:http'
import { unescape as percentDecode } from 'node:querystring'
import type { Guard } from '../http/guard.js'
import { type Speller, segmentsIn, spell } from '../http/path-key.js'
import { type Mode, stricterOf } from '../http/policy.js'
import type { Profile } from '../http/profiles.js'
import type { Route } from '../http/route.js'
import { classifierOf } from './body-rules.js'
import { METHOD_OVERRIDES } from './headers.js'
import type { Settings } from './settings.js'

export interface Rule {
  /** For metrics and operators. */
  readonly name: string
  readonly route: Route
  readonly labels: Readonly<Record<string, string>> | undefined
  readonly graceMs: number
  /** Only with `keyFromPath`. */
  readonly speller?: Speller | undefined
}

const NEED_A_KEY = ['POST', 'PATCH']
const MAY_HAVE_A_KEY = [...NEED_A_KEY, 'PUT', 'DELETE']

/** Which requests are guarded, and by which rule. */
export class Router {
  /** Its profile also shapes the errors of requests that no rule guards. */
  readonly fallback: Route
  /** Every header that carries a key on some route. */
  readonly keyHeaders: readonly string[]
  private readonly listed: (Rule & { method: string; matches: Matcher })[]
  private readonly unlisted: ReadonlyMap<string, Rule>
  /** With a list of routes, the others need no key. */
  private readonly hasList: boolean
  private readonly modes: RouteModes

  constructor(
    private readonly guard: Guard,
    settings: Settings,
  ) {
    this.fallback = guard.route({})
    const usual = { route: this.fallback, labels: settings.labels, graceMs: settings.grace }
    this.unlisted = new Map(MAY_HAVE_A_KEY.map((method) => [method, { ...usual, name: `${method} *` }]))
    this.hasList = withoutExempt(settings.routes).length > 0
    this.modes = new RouteModes(settings)
    const routes = withoutExempt([...settings.routes, ...settings.routeModes])
    this.listed = routes.map(({ route: { method, path }, labels, classify: rules, ...policy }) => {
      const classify = rules?.length ? classifierOf(rules, guard.limits, () => route.profile) : undefined
      const route: Route = guard.route({ ...policy, classify })
      return {
        name: `${method} ${path}`,
        route,
        labels: labels ?? usual.labels,
        graceMs: policy.grace ?? usual.graceMs,
        speller: policy.keyFromPath ? lenientSpellerFor(method, path) : undefined,
        method,
        matches: matcherFor(path),
      }
    })
    this.keyHeaders = [usual, ...this.listed].map(({ route }) => keyHeaderOf(route.profile))
  }

  /** The mode of the request's route. Its tenant may have another. */
  modeFor(req: IncomingMessage, url: string): Mode {
    return this.modes.of(methodsOf(req, url), url)
  }

  /** Whether a browser's preflight is for a request that the gateway must leave as it is. */
  leavesAlone({ headers }: IncomingMessage, url: string): boolean {
    const mode = this.modes.of([`${headers['access-control-request-method']}`.toUpperCase()], url)
    return mode === 'observe' || mode === 'exempt'
  }

  /** Undefined for a request that streams through. */
  ruleFor(req: IncomingMessage, url: string): Rule | undefined {
    const methods = methodsOf(req, url)
    const candidates = this.listed.filter((rule) => methods.includes(rule.method))
    const readings = candidates.length > 0 ? readingsOf(url) : []
    const listed = candidates.find((rule) => readings.some((reading) => rule.matches(reading, true)))
    if (listed) return listed

    const method = methods.find((one) => NEED_A_KEY.includes(one)) ?? methods.find((one) => this.unlisted.has(one))
    if (method === undefined) return undefined
    const rule = this.unlisted.get(method) as Rule
    if (req.headers[keyHeaderOf(rule.route.profile)] !== undefined) return rule
    if (!NEED_A_KEY.includes(method)) return undefined
    if (!this.hasList) return rule
    this.guard.emit({ type: 'unguarded', route: rule.name })
    return undefined
  }
}

/** An exempt route is no rule, so it neither hides a later one nor makes a list of the routes that need a key. */
export function withoutExempt(routes: Settings['routes']): Settings['routes'] {
  return routes.filter(({ mode }) => mode !== 'exempt')
}

function keyHeaderOf(profile: Profile): string {
  return profile.header.toLowerCase()
}

/** The method that some frameworks would route by, in place of the real one. */
export function overrideOf({ headers }: IncomingMessage): string | undefined {
  const name = METHOD_OVERRIDES.find((header) => headers[header] !== undefined)
  return name && headers[name]?.toString().toUpperCase()
}

/** The real method, and each that the upstream might take in its place. */
function methodsOf({ method = '', headers }: IncomingMessage, url: string): string[] {
  const inQuery = method === 'POST' ? /[?&]_method=(\w+)/.exec(url)?.[1] : undefined
  const overrides = [...METHOD_OVERRIDES.map((name) => headers[name]), inQuery].filter((value) => value !== undefined)
  return [method, ...overrides.flatMap((value) => `${value}`.toUpperCase().split(/\s*,\s*/))]
}

interface Entry {
  readonly method: string
  /** Undefined for a route that is only listed as one that needs a key. */
  readonly mode: Mode | undefined
  readonly segments: readonly string[]
  readonly matches: Matcher
}

/** The mode of each request's route, before its tenant is known. */
class RouteModes {
  private readonly usual: Mode
  private readonly entries: readonly Entry[]

  constructor({ mode, exemptRoutes, routeModes, routes }: Settings) {
    this.usual = mode
    const given = [...exemptRoutes.map((route) => ({ route, mode: 'exempt' as const })), ...routeModes, ...routes]
    const entries = given.map(({ route: { method, path }, mode }) => ({
      method,
      mode,
      segments: segmentsOf(path),
      matches: matcherFor(path),
    }))
    this.entries = entries.some((entry) => entry.mode) ? entries : []
  }

  /**
   * The strictest under every reading of the method, the path and the patterns. Otherwise `/search/../pay` would be as
   * exempt as `/search/*` is, and `/orders.pay` as exempt as `/orders`.
   */
  of(methods: readonly string[], url: string): Mode {
    if (this.entries.length === 0) return this.usual
    const readings = readingsOf(url)
    const modesOf = (method: string, reading: readonly string[]): Mode[] =>
      [true, false].map((isLenient) =>
        this.modeAmong(this.entries.filter((entry) => entry.method === method && entry.matches(reading, isLenient))),
      )
    return methods.flatMap((method) => readings.flatMap((reading) => modesOf(method, reading))).reduce(stricterOf)
  }

  /** The order of the settings decides nothing. */
  private modeAmong(matching: readonly Entry[]): Mode {
    const standing = matching.filter((wide) => !matching.some((narrow) => overrules(narrow, wide)))
    const modes = standing.flatMap(({ mode }) => mode ?? [])
    return modes.length > 0 ? modes.reduce(stricterOf) : this.usual
  }
}

/** A route that needs a key is not made exempt by a wider pattern, but takes any other mode from it. */
function overrules(narrow: Entry, wide: Entry): boolean {
  if (narrow.mode === undefined && wide.mode !== 'exempt') return false
  return wide.matches(narrow.segments, false) && !narrow.matches(wide.segments, false)
}

/** The path and query of a request target, which may come as a whole URL. */
export function originForm(target: string): string {
  return target.startsWith('/') ? target : target.replace(/^[a-z][a-z\d+.-]*:\/\/[^/?#]*\/?/i, '/')
}

/**
 * Every way that some router might read this path, as lower-case segments. The upstream's router is not known, and a
 * spelling that slips past a route would run with no key.
 */
export function readingsOf(url: string): string[][] {
  const path = url.split(/[?#]/, 1)[0] ?? ''
  if (/^[\w/-]*$/.test(path)) return [path.toLowerCase().split('/').filter(Boolean)]
  const decoded = percentDecode(path)
  const splits = [
    path.split('/').map((segment) => percentDecode(segment)),
    ...[decoded, percentDecode(decoded), decoded.split(/[;?#\0]/, 1)[0] ?? ''].map((text) => text.split(/[/\\]/)),
  ]
  return splits.flatMap((split) => {
    const segments = split.map(folded)
    return [segments.filter(Boolean), withoutDots(segments.filter(Boolean)), withoutDots(segments).filter(Boolean)]
  })
}

function folded(segment: string): string {
  return (segment.split(';', 1)[0] ?? '').trim().normalize('NFKC').toUpperCase().toLowerCase()
}

/** The upstream's router is not known, so every spelling that some router takes for this path is one. */
function lenientSpellerFor(method: string, pattern: string): Speller {
  const matches = matcherFor(pattern)
  const parts = pattern.split('/').filter(Boolean)
  return (url) => {
    const path = url.split(/[?#]/, 1)[0] ?? ''
    const decoded = percentDecode(path)
    const others = [path, decoded, percentDecode(decoded)].map((text) => text.replaceAll('\\', '/'))
    const segments = [path, ...others].map(segmentsIn).find((reading) => matches(reading.map(folded), true))
    if (!segments) return spell(method, segmentsIn(path))
    const inPattern = (segment: string, at: number): string => {
      const part = parts[at] ?? '*'
      if (!PARAMETER.test(part)) return percentDecode(part)
      // An id may have a dot in it, so only the usual formats are taken off.
      const mayHaveFormat = at === segments.length - 1 && !part.includes('*')
      return mayHaveFormat ? segment.replace(/(?<=.)\.(json|xml)$/i, '') : segment
    }
    return spell(method, segments.map(inPattern))
  }
}

const PARAMETER = /^(:.+|\{.+\}|<.+>|\[.+\]|\*.*)$/

/** A lenient router ignores a suffix such as `.json`, and lets a last `*` stand for no segment at all. */
type Matcher = (reading: readonly string[], isLenient: boolean) => boolean

function segmentsOf(pattern: string): string[] {
  return pattern
    .split('/')
    .filter(Boolean)
    .map((segment) => percentDecode(segment).toLowerCase())
}

/** `:name`, `{name}`, `<name>` and `[name]` stand for one segment, and a last `*` for any number. */
export function matcherFor(pattern: string): Matcher {
  const expected = segmentsOf(pattern)
  const openEnded = /^(\*|\[+\.\.\.|\{\*)/.test(expected.at(-1) ?? '')
  if (openEnded) expected.pop()
  const isParameter = expected.map((segment) => PARAMETER.test(segment))
  return (reading, isLenient) =>
    (reading.length === expected.length ? isLenient || !openEnded : openEnded && reading.length > expected.length) &&
    expected.every(
      (segment, at) =>
        isParameter[at] ||
        reading[at] === segment ||
        // Rails and Spring take `/charges.json` for `/charges`.
        (isLenient && at === reading.length - 1 && reading[at]?.startsWith(`${segment}.`)),
    )
}

function withoutDots(segments: readonly string[]): string[] {
  const kept: string[] = []
  for (const segment of segments) {
    if (segment === '..') kept.pop()
    else if (segment !== '.') kept.push(segment)
  }
  return kept
}
