/** The settings that choose a mode. */
import { z } from 'zod'
import { MODES, type Mode, type TenantMode } from '../http/policy.js'
import { pairsIn, written } from './values.js'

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
