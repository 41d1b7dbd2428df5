import { z } from 'zod'
import { toMilliseconds } from '../core/duration.js'
import { isStorableName } from '../core/storage/store.js'
import { Vault } from '../core/storage/vault.js'
import { type ProfileName, profiles } from '../http/profiles.js'

/** A schema whose every failure says what to write. */
function written<T>(advice: string, read: (value: string) => T | undefined): z.ZodType<T> {
  return z.unknown().transform((value, context) => {
    let result: T | undefined
    try {
      result = ['string', 'number', 'boolean'].includes(typeof value) ? read(String(value).trim()) : undefined
    } catch {
      // The advice says it better than a parser's error.
    }
    if (result !== undefined) return result
    context.addIssue({ code: 'custom', message: `write ${advice}` })
    return z.NEVER
  })
}

const HEADER = /^[\w!#$%&'*+.^`|~-]+$/
const SIZE_UNITS: Record<string, number> = { b: 1, kb: 1e3, kib: 2 ** 10, mb: 1e6, mib: 2 ** 20, gb: 1e9, gib: 2 ** 30 }

const text = (advice: string): z.ZodType<string> => written(advice, (value) => value || undefined)
const whole = (advice: string, most: number): z.ZodType<number> =>
  written(advice, (value) => (/^\d+$/.test(value) && Number(value) <= most ? Number(value) : undefined))
const duration = (least = 1): z.ZodType<number> =>
  written('a duration with its unit, such as 500ms, 30s, 2m or 90d', (value) => toMilliseconds('', value, least))
const size = (mostMib: number): z.ZodType<number> =>
  written(`a size up to ${mostMib}MiB, such as 512KiB or 10MiB`, (value) => {
    const [, amount, unit = 'b'] = /^(\d+(?:\.\d+)?) ?([a-z]+)?$/.exec(value.toLowerCase()) ?? []
    const bytes = Math.round(Number(amount) * (SIZE_UNITS[unit] ?? Number.NaN))
    return bytes <= mostMib * 2 ** 20 ? bytes : undefined
  })
/** One value stands for a list of one. */
const list = <T>(item: z.ZodType<T>): z.ZodType<T[]> => z.preprocess((value) => [value].flat(), z.array(item))
const section = <Shape extends z.ZodRawShape>(shape: Shape): z.ZodObject<Shape, z.core.$strict> =>
  z.strictObject(shape, {
    error: (issue) =>
      `${issue.code === 'unrecognized_keys' ? 'the settings here are' : 'write settings:'} ${Object.keys(shape).join(', ')}`,
  })

function httpUrl(value: string): URL | undefined {
  const url = new URL(value)
  return /^https?:$/.test(url.protocol) && !url.username && !url.password ? url : undefined
}

const url = written('an http:// or https:// URL without a user or password, such as http://127.0.0.1:3000', httpUrl)
const port = whole('a port from 0 to 65535', 65_535)
const yesOrNo = written('true or false', (value) =>
  /^(true|yes|on|1)$/i.test(value) ? true : /^(false|no|off|0)$/i.test(value) ? false : undefined,
)
const header = written("a header's name", (value) => (HEADER.test(value) ? value.toLowerCase() : undefined))
const pointer = text("a field's name, or a JSON pointer such as /order/id")
const profileName = written(`one of ${Object.keys(profiles).join(', ')}`, (value) =>
  Object.hasOwn(profiles, value.toLowerCase()) ? (value.toLowerCase() as ProfileName) : undefined,
)

const ownProfile = section({
  extends: profileName.default('ietf'),
  header: written("a header's name", (value) => (HEADER.test(value) ? value : undefined)).optional(),
  keyPattern: written('a regular expression', (value) => new RegExp(`^(?:${value})$`)).optional(),
  keyRule: text('the pattern in words').optional(),
  quotedKeys: yesOrNo.optional(),
  waits: yesOrNo.optional(),
  replaysErrors: yesOrNo.optional(),
  errorFormat: z.enum(['problem', 'plain', 'stripe'], 'write problem, plain or stripe').optional(),
  outcomes: z
    .record(
      z.string().regex(/^[2-5](\d\d|xx)$/),
      z.enum(['executed', 'not-executed', 'unknown'], 'write executed, not-executed or unknown'),
      'write statuses such as 402 or 4xx, each with its outcome',
    )
    .optional(),
}).transform(({ extends: name, outcomes, ...changes }) => ({
  ...profiles[name],
  ...(changes as object),
  outcomes: { ...profiles[name].outcomes, ...outcomes },
}))

/** Picks the schema by the value's type, so that an error is about the form that was meant. */
function textOrSection<A, B>(asText: z.ZodType<A>, asSection: z.ZodType<B>): z.ZodType<A | B> {
  return z.unknown().transform((value, context) => {
    const result = (typeof value === 'object' ? asSection : asText).safeParse(value)
    for (const issue of result.error?.issues ?? []) context.addIssue({ ...issue })
    return result.success ? result.data : z.NEVER
  })
}

export type TenantSpec =
  | { readonly kind: 'api-key' | 'header'; readonly header: string }
  | { readonly kind: 'jwt' }
  | { readonly kind: 'forward-auth'; readonly url: URL }
  | { readonly kind: 'fixed'; readonly name: string }

const tenant = written<TenantSpec>(
  'whose key it is: api-key:HEADER, jwt, forward-auth:URL, header:HEADER or fixed:NAME',
  (value) => {
    const [, kind, argument = ''] = /^([a-z-]+)(?::\s*(.+))?$/.exec(value) ?? []
    if (kind === 'jwt' && !argument) return { kind }
    if (kind === 'fixed' && isStorableName(argument)) return { kind, name: argument }
    if ((kind === 'api-key' || kind === 'header') && HEADER.test(argument))
      return { kind, header: argument.toLowerCase() }
    const endpoint = kind === 'forward-auth' && httpUrl(argument)
    return endpoint ? { kind: 'forward-auth', url: endpoint } : undefined
  },
)

const policy = {
  profile: textOrSection(profileName, ownProfile).optional(),
  retention: duration().optional(),
  ignore: list(pointer).optional(),
  labels: z.record(z.string(), pointer, 'write names with their JSON pointers, such as order: /order/id').optional(),
}

const routeLine = written("a method and a path, such as 'POST /v1/charges' or 'POST /v1/orders/:id/pay'", (value) => {
  const [, method, path] = /^(POST|PATCH|PUT|DELETE)\s+(\/[^\s?#,]*)$/i.exec(value) ?? []
  return method && path ? { method: method.toUpperCase(), path } : undefined
})
const routeSection = section({ route: routeLine, ...policy })

const schema = section({
  upstream: url,
  tenant,
  port: port.default(8080),
  host: text('an address to listen on, such as 127.0.0.1').default('127.0.0.1'),
  store: written(
    'sqlite:FILE, postgres://… or redis://…',
    (value) => /^(sqlite:|postgres(ql)?:\/\/|rediss?:\/\/).+/.exec(value)?.[0],
  ).default('sqlite:unavez.db'),
  name: text('a name for this service').default('gateway'),
  ...policy,
  routes: list(
    textOrSection(
      routeLine.transform((route): z.output<typeof routeSection> => ({ route })),
      routeSection,
    ),
  ).default([]),
  lease: duration().default(30_000),
  timeout: duration().default(120_000),
  grace: duration(0).default(300_000),
  sweepInterval: duration().optional(),
  reconcileUrl: url.optional(),
  tenantHeaders: list(header).default([]),
  jwksUrl: url.optional(),
  jwtIssuer: text("the tokens' iss").optional(),
  jwtAudience: text("the tokens' aud").optional(),
  jwtClaim: text('the claim that names the tenant').default('sub'),
  authTenantHeader: header.default('x-tenant'),
  authResponseHeaders: list(header).default([]),
  authForwardBody: yesOrNo.default(false),
  trustProxy: yesOrNo.optional(),
  preserveHost: yesOrNo.default(false),
  maxRequest: size(256).optional(),
  maxResponse: size(128).optional(),
  maxBuffered: size(65_536).default(128 * 2 ** 20),
  maxJsonDepth: whole('a number up to 2000', 2000).optional(),
  maxWaiters: whole('a whole number', 1e9).optional(),
  requestTimeout: duration().default(30_000),
  adminPort: port.optional(),
  adminHost: text('an address to listen on, such as 127.0.0.1').default('127.0.0.1'),
  adminAllowedHosts: list(text('a host name')).default([]),
  adminToken: written('at least 16 visible ASCII characters', (value) =>
    /^[!-~]{16,}$/.test(value) ? value : undefined,
  ).optional(),
  secrets: list(
    written('32 bytes in base64 or hex, as from "openssl rand -base64 32"', (value) => new Vault([value]) && value),
  ).default([]),
  logLevel: z
    .enum(['debug', 'info', 'warn', 'error', 'silent'], 'write debug, info, warn, error or silent')
    .default('info'),
})

export const settingsSchema = schema.superRefine((settings, context) => {
  for (const name of ['jwksUrl', 'jwtIssuer', 'jwtAudience'] as const) {
    if (settings.tenant.kind !== 'jwt' || settings[name]) continue
    context.addIssue({
      code: 'custom',
      path: [name],
      message: 'the jwt tenant needs --jwks-url, --jwt-issuer and --jwt-audience',
    })
  }
})

export const SETTING_NAMES: readonly string[] = Object.keys(schema.shape)

export type Settings = z.output<typeof schema>
