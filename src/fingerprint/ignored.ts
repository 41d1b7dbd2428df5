/** The fields that may change between retries, which the fingerprint leaves out. */
import type { Rules } from '../model/record.js'

/** The members to leave out, by name. `true` ends a path, and the name `*` stands for every member or item. */
export class Ignored {
  private readonly below = new Map<string, Ignored | true>()

  /** Each path is the steps of one pointer. */
  constructor(paths: readonly (readonly string[])[]) {
    for (const step of new Set(paths.map(([first = '']) => first))) {
      const rests = paths.filter(([first]) => first === step || first === '*').map((path) => path.slice(1))
      this.below.set(step, rests.some((rest) => rest.length === 0) ? true : new Ignored(rests))
    }
  }

  get size(): number {
    return this.below.size
  }

  get(name: string): Ignored | true | undefined {
    return this.below.get(name) ?? this.below.get('*')
  }
}

/** The steps of a JSON pointer (`/meta/sentAt`). A plain name is one step. */
export function stepsOf(pointer: string): string[] {
  if (!pointer.startsWith('/')) return [pointer]
  return pointer
    .slice(1)
    .split('/')
    .map((step) => step.replaceAll('~1', '/').replaceAll('~0', '~'))
}

/** Throws on an entry that would not do what it seems to. */
export function compileIgnored(pointers: readonly string[]): Ignored {
  if (!Array.isArray(pointers)) throw new TypeError("ignore is not a list: write ignore: ['sentAt']")
  for (const pointer of pointers) {
    const problem = problemWith(pointer)
    if (problem) throw new RangeError(`ignore has ${JSON.stringify(pointer)}, which ${problem}`)
  }
  return new Ignored(pointers.map(stepsOf))
}

function problemWith(pointer: unknown): string | undefined {
  if (typeof pointer !== 'string' || ['', '/'].includes(pointer.trim())) return 'names no field'
  if (pointer !== pointer.trim() || /,\s|,\//.test(pointer) || /^[^/].*,/.test(pointer)) {
    return 'looks like a list: give each field as an entry of its own, without spaces around it'
  }
  const steps = stepsOf(pointer)
  if (steps.at(-1) === '*') return 'would leave out every member: name the field, as in /items/*/sentAt'
  if (steps.some((step) => step !== '*' && step.includes('*')))
    return 'has * inside a name: * must be a whole step, as in /items/*/sentAt'
  if (steps.at(-1) === '') return 'ends with a slash: leave that out'
  if (steps.some((step) => step.includes('[]'))) return 'has []: write * for every item, as in /items/*/sentAt'
  if (!pointer.startsWith('/') && /[./]/.test(pointer)) {
    const nested = `/${pointer.replace(/^\$\./, '').replaceAll('.', '/')}`
    return `looks like a path: write ${nested} for a nested field, or /${pointer.replaceAll('/', '~1')} for a field of that very name`
  }
  return undefined
}

/** Whether a fingerprint under these rules is the one under today's. */
export function hasSameFields(rules: Rules | undefined, today: readonly string[]): boolean {
  return rules?.ignore.length === today.length && rules.ignore.every((pointer) => today.includes(pointer))
}
