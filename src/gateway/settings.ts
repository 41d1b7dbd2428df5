import { z } from 'zod'
import { messageOf } from '../engine/events.js'
import { Vault } from '../engine/storage/vault.js'
import { compileIgnored } from '../fingerprint/ignored.js'
import { hasParameter, NEEDS_PARAMETER } from '../http/path-key.js'
import { checkKeyField, comparedHeaders } from '../http/policy.js'
import { type ProfileName, profiles } from '../http/profiles.js'
import { signingKeyOf } from './reconciler.js'
import { hasPlaceholder, parseSpec, SPEC_FORMS } from './tenants/spec.js'
import {
  commaList,
  duration,
  HEADER_NAME,
  header,
  httpUrl,
  list,
  mode,
  namedTokens,
  origin,
  pointer,
  port,
  routeMode,
  section,
  size,
  tenantMode,
  tenantModes,
  text,
  textOrSection,
  url,
  whole,
  written,
  yesOrNo,
} from './values.js'

const DEFAULT_NAME = 'gateway'

const profileName = written(`one of ${Object.keys(profiles).join(', ')}`, (value) =>
  Object.hasOwn(profiles, value.toLowerCase()) ? (value.toLowerCase() as ProfileName) : undefined,
)

const outcome = z.enum(['executed', 'not-executed', 'unknown'], 'write executed, not-executed or unknown')

const ownProfile = section({
  extends: profileName.default('ietf'),
  header: written("a header's name", (value) => (HEADER_NAME.test(value) ? value : undefined)).optional(),
  keyPattern: written('a regular expression', (value) => new RegExp(`^(?:${value})$`)).optional(),
  keyRule: text('the pattern in words').optional(),
  quotedKeys: yesOrNo.optional(),
  waits: yesOrNo.optional(),
  replaysErrors: yesOrNo.optional(),
  errorFormat: z.enum(['problem', 'plain', 'stripe'], 'write problem, plain or stripe').optional(),
  outcomes: z
    .record(z.string().regex(/^[2-5](\d\d|xx)$/), outcome, 'write statuses such as 402 or 4xx, each with its outcome')
    .optional(),
}).transform(({ extends: name, outcomes, ...changes }) => ({
  ...profiles[name],
  ...(changes as object),
  outcomes: { ...profiles[name].outcomes, ...outcomes },
}))

const tenant = written(`whose key it is: ${SPEC_FORMS}`, parseSpec)

const ignoredField = pointer.superRefine((field, context) => {
  try {
    // YAML joins lines that lack their dashes with a space.
    if (/^[^/].*\s|\s\//.test(field))
      throw new Error('put commas between fields, and write a name with a space as "/a b"')
    compileIgnored([field])
  } catch (error) {
    context.addIssue({ code: 'custom', message: messageOf(error) })
  }
})

const oneField = (example: string): z.ZodType<string> =>
  written(`a field's name, or a JSON pointer such as ${example}`, (value) => {
    checkKeyField(value)
    return value
  })

const bodyRule = section({
  pointer: oneField('/status'),
  equals: list(written('the values to look for, such as [processing, pending]', (value) => value)).refine(
    (values) => values.length > 0,
    'write the values to look for, such as [processing, pending]',
  ),
  outcome,
})

const comparedHeader = written(
  "the name of a header that is the same on every retry, such as Api-Version, and not a credential's or a signature's",
  (value) => comparedHeaders([value])[0],
)

const policy = {
  keyField: oneField('/idempotency_key').optional(),
  compareHeaders: commaList(comparedHeader).optional(),
  profile: textOrSection(profileName, ownProfile).optional(),
  retention: duration().optional(),
  repeatable: duration().optional(),
  timeout: duration().optional(),
  grace: duration(0).optional(),
  ignore: commaList(ignoredField).optional(),
  labels: z.record(z.string(), pointer, 'write names with their JSON pointers, such as order: /order/id').optional(),
}

const routeLine = written("a method and a path, such as 'POST /v1/charges' or 'POST /v1/orders/:id/pay'", (value) => {
  const [, method, path] = /^(POST|PATCH|PUT|DELETE)\s+(\/[^\s?#,]*)$/i.exec(value) ?? []
  return method && path ? { method: method.toUpperCase(), path } : undefined
})
const routeSection = section({
  route: routeLine,
  mode: mode.optional(),
  tenantModes: tenantModes.optional(),
  keyFromPath: yesOrNo.optional(),
  unique: oneField('/order_id').optional(),
  classify: list(bodyRule).optional(),
  ...policy,
}).superRefine(({ route, keyFromPath, keyField }, context) => {
  const refuse = (message: string): void => context.addIssue({ code: 'custom', path: ['keyFromPath'], message })
  if (keyFromPath && !hasParameter(route.path)) refuse(NEEDS_PARAMETER)
  if (keyFromPath && keyField !== undefined) refuse('a route has either keyFromPath or keyField')
})

const schema = section({
  upstream: url,
  tenant,
  previousTenants: list(tenant).default([]),
  sameTenantsAs: tenant.optional(),
  forgetTenants: list(tenant).default([]),
  port: port.default(8080),
  host: text('an address to listen on, such as 127.0.0.1').default('127.0.0.1'),
  store: written(
    'sqlite:FILE, postgres://…, mysql://…, mongodb://… or redis://…',
    (value) => /^(sqlite:|(postgres(ql)?|mysql|mariadb|mongodb(\+srv)?|rediss?):\/\/).+/.exec(value)?.[0],
  ).default('sqlite:unavez.db'),
  name: text('a name for this service').optional(),
  formerNames: list(text('a name that this service had')).default([]),
  namespace: text("a name for this service's own keys").optional(),
  ...policy,
  routes: list(
    textOrSection(
      routeLine.transform((route): z.output<typeof routeSection> => ({ route })),
      routeSection,
    ),
  ).default([]),
  mode: tenantMode.default('enforce'),
  tenantModes: tenantModes.optional(),
  routeModes: list(routeMode(routeLine)).default([]),
  exemptRoutes: list(routeLine).default([]),
  lease: duration().default(30_000),
  grace: duration(0).default(300_000),
  sweepInterval: duration().optional(),
  reconcileUrl: url.optional(),
  reconcileSecret: commaList(
    written('whsec_ and at least 24 bytes in base64, as from "openssl rand -base64 32"', signingKeyOf),
  ).default([]),
  tenantHeaders: commaList(header).default([]),
  whoamiPointer: pointer.default('/id'),
  jwksUrl: url.optional(),
  jwtIssuer: text("the tokens' iss").optional(),
  jwtAudience: text("the tokens' aud").optional(),
  jwtClientIds: commaList(text('the client_id of tokens that have no aud')).default([]),
  jwtClaim: text('the claim that names the tenant').default('sub'),
  authTenantHeader: header.default('x-tenant'),
  authResponseHeaders: commaList(header).default([]),
  authForwardBody: yesOrNo.default(false),
  trustProxy: yesOrNo.optional(),
  preserveHost: yesOrNo.default(false),
  upstreamKeepAlive: yesOrNo.default(false),
  upstreamHealth: written('a path such as /healthz, or a URL', (value) =>
    /^\/[!-~]*$/.test(value) ? value : httpUrl(value),
  ).default('/'),
  corsOrigins: commaList(origin).default([]),
  accessLog: yesOrNo.default(false),
  shutdownDelay: duration(0).default(0),
  maxRequest: size(256).optional(),
  maxResponse: size(128).optional(),
  maxBuffered: size(65_536).optional(),
  maxJsonDepth: whole('a number up to 2000', 2000).optional(),
  maxWaiters: whole('a whole number', 1e9).optional(),
  requestTimeout: duration().default(30_000),
  adminPort: port.optional(),
  adminHost: text('an address to listen on, such as 127.0.0.1').default('127.0.0.1'),
  adminAllowedHosts: commaList(text('a host name')).default([]),
  operators: namedTokens.default([]),
  readOnlyOperators: namedTokens.default([]),
  adminToken: written('at least 16 visible ASCII characters', (value) =>
    /^[!-~]{16,}$/.test(value) ? value : undefined,
  ).optional(),
  secrets: commaList(
    written('32 bytes in base64 or hex, as from "openssl rand -base64 32"', (value) => new Vault([value]) && value),
  ).default([]),
  logLevel: z
    .enum(['debug', 'info', 'warn', 'error', 'silent'], 'write debug, info, warn, error or silent')
    .default('info'),
})

export const settingsSchema = schema.transform((settings, context) => {
  const refuse = (name: string, message: string): void => context.addIssue({ code: 'custom', path: [name], message })
  const specs = {
    tenant: settings.tenant(settings),
    previousTenants: settings.previousTenants.map((spec) => spec(settings)),
    sameTenantsAs: settings.sameTenantsAs?.(settings),
    forgetTenants: settings.forgetTenants.map((spec) => spec(settings)),
  }

  const jwt = [specs.tenant, ...specs.previousTenants].filter((spec) => spec.kind === 'jwt')
  if (jwt.length > 0) {
    const advice = 'the jwt tenant needs --jwks-url, --jwt-issuer and --jwt-audience'
    if (!settings.jwksUrl) refuse('jwksUrl', advice)
    if (jwt.some(({ issuer }) => !issuer)) refuse('jwtIssuer', advice)
    if (!settings.jwtAudience) refuse('jwtAudience', advice)
  }
  if (specs.previousTenants.some(hasPlaceholder)) {
    refuse('previousTenants', 'in place of HOST or HEADER, write what the earlier --tenant had')
  }
  if (settings.reconcileUrl && settings.name === undefined) {
    refuse(
      'name',
      `--reconcile-url needs a name, so that it is never asked about another service's keys. --name ${DEFAULT_NAME} keeps the keys that this gateway has made so far`,
    )
  }
  if (settings.namespace !== undefined && settings.name === undefined) {
    refuse(
      'name',
      `--namespace needs a name, because gateways with none are taken for one, and find each other's keys. If this one has keys already, add --former-name ${DEFAULT_NAME} too`,
    )
  }
  return { ...settings, ...specs, name: settings.name ?? DEFAULT_NAME }
})

export const SETTING_NAMES: readonly string[] = Object.keys(schema.shape)

export type Settings = z.output<typeof settingsSchema>
