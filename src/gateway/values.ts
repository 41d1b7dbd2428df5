/** The kinds of value that a setting can have. */

import { z } from 'zod'
import { toMilliseconds } from '../engine/options.js'
import { MODES, type Mode, type TenantMode } from '../http/policy.js'

/** A schema whose every failure says what to write. */
export function written<T>(advice: string, read: (value: string) => T | undefined): z.ZodType<T> {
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

export const HEADER_NAME = /^[\w!#$%&'*+.^`|~-]+$/
const SIZE_UNITS: Record<string, number> = { b: 1, kb: 1e3, kib: 2 ** 10, mb: 1e6, mib: 2 ** 20, gb: 1e9, gib: 2 ** 30 }

export const text = (advice: string): z.ZodType<string> => written(advice, (value) => value || undefined)
export const whole = (advice: string, most: number): z.ZodType<number> =>
  written(advice, (value) => (/^\d+$/.test(value) && Number(value) <= most ? Number(value) : undefined))
export const duration = (least = 1): z.ZodType<number> =>
  written('a duration with its unit, such as 500ms, 30s, 2m or 90d', (value) => toMilliseconds('', value, least))
export const size = (mostMib: number): z.ZodType<number> =>
  written(`a size up to ${mostMib}MiB, such as 512KiB or 10MiB`, (value) => {
    const [, amount, unit = 'b'] = /^(\d+(?:\.\d+)?) ?([a-z]+)?$/.exec(value.toLowerCase()) ?? []
    const bytes = Math.round(Number(amount) * (SIZE_UNITS[unit] ?? Number.NaN))
    return bytes <= mostMib * 2 ** 20 ? bytes : undefined
  })
/** One value stands for a list of one. */
export const list = <T>(item: z.ZodType<T>): z.ZodType<T[]> => z.preprocess((value) => [value].flat(), z.array(item))
/** A list whose items hold no comma, so that `a, b` can only mean two. */
export const commaList = <T>(item: z.ZodType<T>): z.ZodType<T[]> => {
  const split = (value: unknown): unknown =>
    typeof value === 'string' && value.includes(',') ? value.split(',').filter((part) => part.trim()) : value
  return z.preprocess((value) => [value].flat().flatMap(split), z.array(item))
}
export const section = <Shape extends z.ZodRawShape>(shape: Shape): z.ZodObject<Shape, z.core.$strict> =>
  z.strictObject(shape, {
    error: (issue) =>
      `${issue.code === 'unrecognized_keys' ? 'the settings here are' : 'write settings:'} ${Object.keys(shape).join(', ')}`,
  })

/** A table as a list of `NAME=VALUE`. A value that is a table or a list is left blank, and so is refused. */
function pairsIn(table: object): string[] {
  return Object.entries(table).map(([name, value]) => `${name}=${typeof value === 'object' ? '' : value}`)
}

export function httpUrl(value: string): URL | undefined {
  if (!URL.canParse(value)) return undefined
  const url = new URL(value)
  return /^https?:$/.test(url.protocol) && !url.username && !url.password ? url : undefined
}

export const url = written(
  'an http:// or https:// URL without a user or password, such as http://127.0.0.1:3000',
  httpUrl,
)
/** As a browser spells it. An app's web view has a scheme of its own, such as `capacitor://localhost`. */
export const origin = written('an origin with no path, such as https://shop.example, or *', (value) => {
  if (value === '*') return value
  const bare = /^[a-z][a-z\d+.-]*:\/\/[^\s/?#@*]+(?=\/?$)/.exec(value.toLowerCase())?.[0]
  return bare && (httpUrl(bare)?.origin ?? bare)
})
export const port = whole('a port from 0 to 65535', 65_535)
export const yesOrNo = written('true or false', (value) =>
  /^(true|yes|on|1)$/i.test(value) ? true : /^(false|no|off|0)$/i.test(value) ? false : undefined,
)
export const header = written("a header's name", (value) => (HEADER_NAME.test(value) ? value.toLowerCase() : undefined))
export const pointer = text("a field's name, or a JSON pointer such as /order/id")

/** Picks the schema by the value's type, so that an error is about the form that was meant. */
export function textOrSection<A, B>(asText: z.ZodType<A>, asSection: z.ZodType<B>): z.ZodType<A | B> {
  return z.unknown().transform((value, context) => {
    const result = (typeof value === 'object' ? asSection : asText).safeParse(value)
    for (const issue of result.error?.issues ?? []) context.addIssue({ ...issue })
    return result.success ? result.data : z.NEVER
  })
}

const modeIn = (text: string): Mode | undefined => MODES.find((mode) => mode === text.trim().toLowerCase())

function tenantModeIn(text: string): TenantMode | undefined {
  const mode = modeIn(text)
  return mode === 'exempt' ? undefined : mode
}

/** A name may hold `=` too. */
function halvesOf(text: string): [subject: string, mode: string] {
  const [, subject = '', mode = ''] = /^(.*)=([^=]*)$/s.exec(text) ?? []
  return [subject.trim(), mode]
}

export const mode = written('observe, optional, enforce or exempt', modeIn)

export const tenantMode = written('observe, optional or enforce', tenantModeIn)

const tenantAndMode = written("a tenant's name, =, and observe, optional or enforce", (value) => {
  const [tenant, text] = halvesOf(value)
  const mode = tenantModeIn(text)
  return tenant && mode ? ([tenant, mode] as const) : undefined
})

/** A list of `NAME=MODE`, or in the file, names with their modes. */
export const tenantModes = z
  .preprocess((value) => {
    const isTable = typeof value === 'object' && value !== null && !Array.isArray(value)
    return isTable ? pairsIn(value) : [value].flat()
  }, z.array(tenantAndMode))
  .transform((pairs) => Object.fromEntries(pairs))

export function routeMode<Route>(routeLine: z.ZodType<Route>): z.ZodType<{ route: Route; mode: Mode }> {
  return written(
    "a route, =, and observe, optional, enforce or exempt, such as 'POST /v1/charges=observe'",
    (value) => {
      const [line, text] = halvesOf(value)
      const mode = modeIn(text)
      return mode && { route: routeLine.parse(line), mode }
    },
  )
}

export interface NamedToken {
  readonly name: string
  readonly token: string
}

export const OPERATOR_FORM =
  'NAME=TOKEN for each, with commas between, and tokens of at least 16 visible ASCII characters'

const namedToken = written(OPERATOR_FORM, (value) => {
  const [, name, token] = /^([^=]+)=\s*([!-~]{16,})$/.exec(value) ?? []
  return name && token ? { name: name.trim(), token } : undefined
})

/** A file may also have each name with its token, as `Ana: TOKEN`. */
export const namedTokens: z.ZodType<NamedToken[]> = z.preprocess(
  (value) => [value].flat().flatMap((item) => (item && typeof item === 'object' ? pairsIn(item) : item)),
  commaList(namedToken),
)

export function operatorsOf(
  operators: readonly NamedToken[],
  readOnlyOperators: readonly NamedToken[],
): (NamedToken & { readonly readOnly?: boolean })[] {
  return [...operators, ...readOnlyOperators.map((operator) => ({ ...operator, readOnly: true }))]
}
