! Messages show variables, procedures and lines as the program has them.
! It is built with no flag for lines, and a region still has its line.
include 'support/test.inc'

module physics
  implicit none
  real(8), allocatable :: density(:)
contains
  subroutine step()
    allocate (density(100), source=1d0)
    !$omp target enter data map(to: density)
    !$omp target
    density(1) = 2
    !$omp end target
    !$omp target exit data map(from: density)
  end subroutine

  subroutine absent()
    allocate (density(100))
    !$omp target map(present, tofrom: density)
    density(1) = 2
    !$omp end target
  end subroutine

  ! Memory that has really been freed will not do, since the GPU's driver may take its addresses.
  subroutine deallocated()
    use iso_c_binding
    real(8), pointer :: stale(:)
    call c_f_pointer(transfer(4096_c_intptr_t, c_null_ptr), stale, [10])
    !$omp target enter data map(to: stale)
  end subroutine
end module

program fortran_messages
  use physics
  use test
  select case (scenario())
  case ('step'); call step()
  case ('absent'); call absent()
  case ('deallocated'); call deallocated()
  case default
    ! flang passes no name for a variable that no clause names.
    call expect('step', 'LIBOMPTARGET_INFO=1', 'region at line 12 of physics::step with 1 arg', &
                '\(unknown|FIRModule|\(/')
    call expect('step', 'LIBOMPTARGET_INFO=1', 'tofrom\(density\)\[800\] at .*, implicit')
    call expect('step', 'LIBOMPTARGET_INFO=-1', "copying from device to host 'density', 800 bytes", &
                "descriptor|, 4[08] bytes|'/")
    call expect('step', 'OFFRAMP_PROFILE=1', 'target at line 12 in physics::step', '_QM|FIRModule')
    call expect('absent', '', "line 20 of physics::absent failed.*: 'density' \(800 bytes")
    call expect('deallocated', '', "with -gline-directives-only.*copy 'stale' .*not allocated or associated", &
                'length of 0')
    print '(a)', 'ok'
  end select
end program
