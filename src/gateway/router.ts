import type { IncomingMessage } from 'node:http'
import type { LabelsInput } from '../core/labels.js'
import { stepsOf } from '../fingerprint/ignored.js'
import { isJson, sourceAt, textOf } from '../fingerprint/json-text.js'
import { type Body, FORM, mediaTypeOf } from '../fingerprint/request.js'
import type { Guard } from '../http/guard.js'
import type { Route } from '../http/route.js'
import { matcherFor, readingsOf } from './paths.js'
import type { Settings } from './settings.js'

export interface Rule {
  /** For metrics and operators. */
  readonly name: string
  readonly route: Route
  readonly labels: Readonly<Record<string, string>> | undefined
}

/** Which requests are guarded, and by which rule. */
export class Router {
  /** Its profile also shapes the errors of requests that no rule guards. */
  readonly fallback: Route
  private readonly listed: (Rule & { method: string; matches(reading: readonly string[]): boolean })[]
  private readonly unlisted: Record<string, Rule>

  constructor(
    private readonly guard: Guard,
    settings: Settings,
  ) {
    this.fallback = guard.route({})
    const rule = (method: string): Rule => ({ name: `${method} *`, route: this.fallback, labels: settings.labels })
    this.unlisted = { POST: rule('POST'), PATCH: rule('PATCH') }
    this.listed = settings.routes.map(({ route: { method, path }, labels, ...policy }) => ({
      name: `${method} ${path}`,
      route: guard.route(policy),
      labels: labels ?? settings.labels,
      method,
      matches: matcherFor(path),
    }))
  }

  /** Undefined for a request that streams through. */
  ruleFor(req: IncomingMessage, url: string): Rule | undefined {
    const { method = '' } = req
    const override = overrideOf(req)
    const candidates = this.listed.filter((rule) => rule.method === method || rule.method === override)
    const readings = candidates.length > 0 ? readingsOf(url) : []
    const listed = candidates.find((rule) => readings.some(rule.matches))
    const rule =
      listed ??
      this.unlisted[method] ??
      (override === 'POST' || override === 'PATCH' ? this.unlisted[override] : undefined)
    if (!rule || listed || this.listed.length === 0) return rule
    if (req.headers[rule.route.profile.header.toLowerCase()] !== undefined) return rule
    this.guard.emit({ type: 'unguarded', route: rule.name })
    return undefined
  }
}

/** The method that some frameworks would route by, in place of the real one. */
export function overrideOf({ headers }: IncomingMessage): string | undefined {
  const override = headers['x-http-method-override'] ?? headers['x-http-method'] ?? headers['x-method-override']
  return override?.toString().toUpperCase()
}

/** Values are taken from the text, so a long account number is not rounded. `/a/b` is the form field `a[b]`. */
export function labelsIn(
  body: Body,
  contentType: string | undefined,
  pointers: Readonly<Record<string, string>>,
): LabelsInput {
  const text = (body instanceof Uint8Array && textOf(body)) || ''
  const json = isJson(text)
  const form = new URLSearchParams(!json && mediaTypeOf(contentType) === FORM ? text : '')
  const valueAt = (pointer: string): unknown => {
    if (!json) return form.get(stepsOf(pointer).reduce((field, step) => `${field}[${step}]`))
    const source = sourceAt(text, pointer)
    // An object would put part of the body in the store.
    return source && /^["{[n]/.test(source) ? JSON.parse(source) : source
  }
  return Object.fromEntries(Object.entries(pointers).map(([name, pointer]) => [name, valueAt(pointer)]))
}
